"""Jobs with the depth and the number of tensors of real ones, at a toy width. `scale` multiplies those."""

import functools
import itertools
from typing import Any, Callable, NamedTuple

import torch
from torch import nn

from ds_gradfix.fixes import DEEPSPEED, MEGATRON
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import start_engine
from ds_gradfix.verify.fixtures.megatron import gpt, jobs, stand_ins, training

WIDTH, WORDS, LAYERS, EXPERTS = 32, 64, 6, 200
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class EngineJob:
    def __init__(self, model, step, stage, precision="bf16", accumulation=1, groups=list, **zero):
        size = sum(weight.numel() for weight in model.parameters())
        buckets = {"reduce_bucket_size": size // 8, "allgather_bucket_size": size // 16 * 2}
        if stage == 3:
            buckets.update(stage3_param_persistence_threshold=4 * WIDTH, stage3_prefetch_bucket_size=size // 16)
            buckets.update(stage3_max_reuse_distance=size // 4)
        self._config = {
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": stage, **buckets, **zero},
            precision: {"enabled": True, **({"loss_scale": 16} if precision == "fp16" else {})},
        }
        self._model, self._step, self._groups = model, step, groups

    def start(self):
        def adam(weights):
            return torch.optim.AdamW(self._groups([each for each in weights if each.requires_grad]), 1e-4, fused=True)

        self._engine = start_engine(self._model, self._config, adam)

    def step(self):
        self._step(self._engine)

    def save(self, folder):
        self._engine.save_checkpoint(folder)

    def load(self, folder):
        self._engine.load_checkpoint(folder)


def looping(loss_of):
    def step(engine):
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(loss_of(engine))
            engine.step()

    return step


def by_decay(weights):
    return [
        {"params": [each for each in weights if each.dim() > 1]},
        {"params": [each for each in weights if each.dim() <= 1], "weight_decay": 0.0},
    ]


def llama(scale, stage, lora=False, layers=LAYERS, **options):
    import peft
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 2, "vocab_size": WORDS}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers * scale, **sizes))
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    ids = torch.randint(WORDS, (1, 4))
    return EngineJob(model, looping(lambda engine: engine(ids, labels=ids, use_cache=False).loss), stage, **options)


def t5(scale, stage, **options):
    import transformers

    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 2 * WIDTH, "num_heads": 4, "vocab_size": WORDS}
    config = transformers.T5Config(num_layers=LAYERS * scale // 2, decoder_start_token_id=0, **sizes)
    ids, model = torch.randint(WORDS, (1, 4)), transformers.T5ForConditionalGeneration(config)
    return EngineJob(model, looping(lambda engine: engine(ids, labels=ids).loss), stage, groups=by_decay, **options)


def feed_forward():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))


class Tasks(nn.Module):
    """A trunk, and heads that take turns."""

    def __init__(self, scale):
        super().__init__()
        self.trunk = nn.Sequential(*(feed_forward() for _ in range(2 * LAYERS * scale)))
        self.heads = nn.ModuleList(feed_forward() for _ in range(3))
        self._turns = itertools.cycle(self.heads)

    def forward(self, x):
        return next(self._turns)(self.trunk(x)).float().square().mean()


def tasks(scale, stage):
    x = torch.randn(2, WIDTH).bfloat16()
    return EngineJob(Tasks(scale), looping(lambda engine: engine(x)), stage)


def experts(scale, stage):
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    torch._dynamo.config.disable = True  # some releases would compile the gate
    model = nn.Sequential(feed_forward(), MoE(WIDTH, nn.Linear(WIDTH, WIDTH), EXPERTS * scale, 2, use_rts=False))
    x = torch.randn(1, 8, WIDTH).bfloat16()
    step = looping(lambda engine: engine(x)[0].float().square().mean())
    return EngineJob(model, step, stage, groups=lambda weights: split({"params": weights, "name": "all"}))


def pipeline(scale, stage):
    import deepspeed

    model = deepspeed.PipelineModule([feed_forward() for _ in range(2 * LAYERS * scale)], 2, loss_fn=nn.MSELoss())
    batches = itertools.repeat(torch.randn(2, 3, WIDTH).bfloat16().unbind())
    return EngineJob(model, lambda engine: engine.train_batch(batches), stage, accumulation=8)


class MegatronJob:
    """Its checkpoints are the trainer's work, so it has none."""

    def __init__(self, scale):
        stand_ins.stand_in_for_training()
        self._config = jobs.start(torch.device("cpu"), num_layers=LAYERS * scale)
        self._model = gpt.build(self._config, torch.device("cpu"), False, 0, 1, None)
        self._ids = torch.randint(gpt.VOCABULARY, (jobs.BATCH, jobs.LENGTH))

    def start(self):
        from megatron.core.distributed import finalize_model_grads

        job = training.GptJob(ddp={"overlap_grad_reduce": True, "use_distributed_optimizer": True})
        self._config.finalize_model_grads_func = finalize_model_grads
        self._model = jobs.data_parallel(self._config, self._model, **job.ddp)
        self._config.no_sync_func = self._model.no_sync
        self._optimizer = training.megatron_optimizer(job, [self._model])

    def step(self):
        positions = torch.arange(jobs.LENGTH).expand_as(self._ids)
        future = (positions[0, None, :] > positions[0, :, None])[None, None]
        self._model.zero_grad_buffer()
        self._optimizer.zero_grad()
        jobs.run_schedule([self._model], lambda model, _: model(self._ids, positions, future, labels=self._ids))
        self._optimizer.step()


class Job(NamedTuple):
    build: Callable[[int], Any]
    framework: Any = DEEPSPEED


def _job(build, stage, **options):
    return Job(functools.partial(build, stage=stage, **options))


JOBS = {
    "llama_zero0": _job(llama, 0),
    "llama_zero1_fp16": _job(llama, 1, precision="fp16"),
    "llama_zero2": _job(llama, 2, accumulation=2),
    "llama_zero2_offload": _job(llama, 2, **OFFLOAD),
    "llama_zero3": _job(llama, 3),
    "lora_zero3": _job(llama, 3, lora=True, layers=LAYERS // 2),
    "t5_zero1_offload": _job(t5, 1, accumulation=2, **OFFLOAD),
    "t5_zero3_offload_fp16": _job(t5, 3, precision="fp16", **OFFLOAD),
    "tasks_zero2": _job(tasks, 2),
    "experts_zero2": _job(experts, 2),
    "pipeline_zero1": _job(pipeline, 1),
    "megatron": Job(MegatronJob, MEGATRON),
}
