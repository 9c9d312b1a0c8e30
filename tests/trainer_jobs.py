"""Jobs for Hugging Face's trainers and accelerate, each beside a plain PyTorch loop in one process.

An epoch is one step over all the data, so the order in which a trainer deals it out does not matter.
"""

import copy
import functools
import gc
import importlib
import logging
from typing import NamedTuple

import pytest
import torch
from support import require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.trial import STOCK, on_ranks

RANKS, MICRO_BATCH, ACCUMULATION, STEPS, RATE, MOMENTUM = 2, 2, 4, 2, 0.1, 0.5
ROWS, LENGTH, WORDS = RANKS * MICRO_BATCH * ACCUMULATION, 6, 32
TOLERANCE = 1e-3  # an update is the difference of two fp32 weights


class Job(NamedTuple):
    stage: int = 2
    offload: bool = False
    lora: bool = False
    reentrant: object = None  # None for no checkpointing
    flag: bool = True
    clipping: object = "auto"  # None to leave the key out


def preload(*modules):
    """Once, since the ranks are forked."""
    require(DEEPSPEED)
    for module in ("accelerate", *modules):
        pytest.importorskip(module.partition(".")[0])
        importlib.import_module(module)
    gc.freeze()  # or each rank's first collection copies every page


def run(train, *arguments, **keywords):
    """The worst rank's comparison, and the lines of the log. The ranks start with every patch off."""

    def work(device):
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("ds_gradfix").addHandler(handler)
        return compare(train(*arguments, **keywords)), lines

    comparisons, logs = zip(*on_ranks(DEEPSPEED, work, RANKS, STOCK))
    return max(comparisons), [line for lines in logs for line in lines]


def deepspeed_config(job):
    zero = {"stage": job.stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero.update({"offload_optimizer": {"device": "cpu"}} if job.offload else {})
    zero.update({"stage3_param_persistence_threshold": 0} if job.stage == 3 else {})
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        **({} if job.clipping is None else {"gradient_clipping": job.clipping}),
        **({"gradfix": True} if job.flag else {}),
    }


def trainer_options(job, folder, **changes):
    checkpointing = {"gradient_checkpointing_kwargs": {"use_reentrant": job.reentrant}}
    return {
        "output_dir": str(folder),
        "deepspeed": deepspeed_config(job),
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": MICRO_BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "num_train_epochs": STEPS,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "gradient_checkpointing": job.reentrant is not None,
        **({} if job.reentrant is None else checkpointing),
        **changes,
    }


def llama(lora=False):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, use_cache=False, initializer_range=0.2, pad_token_id=0, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if not lora:
        return model
    import peft

    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, adapters)


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{n}>": n for n in range(WORDS)}, "<1>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<0>", bos_token="<1>", eos_token="<2>"
    )


def random_tokens(seed=0):
    return torch.randint(3, WORDS, (ROWS, LENGTH), generator=torch.Generator().manual_seed(seed))


def as_text(ids):
    return "".join(f" <{n}>" for n in ids.tolist())


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=RATE, momentum=MOMENTUM)


def with_sgd(trainer):
    trainer.optimizer_cls_and_kwargs = torch.optim.SGD, {"lr": RATE, "momentum": MOMENTUM}  # not every trainer takes it
    return trainer


class Reference:
    """Make it before the trainer's arguments, which change how models are built."""

    def __init__(self, model, loss_of, max_norm=None):
        self.start, self.trained = copy.deepcopy(model), copy.deepcopy(model)
        optimizer = sgd(self.trained)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss_of(self.trained).backward()
            if max_norm:
                assert torch.nn.utils.clip_grad_norm_(self.trained.parameters(), max_norm) > max_norm
            optimizer.step()

    def updates_beside(self, model):
        import deepspeed

        got, wanted = dict(model.named_parameters()), dict(self.trained.named_parameters())
        with deepspeed.zero.GatheredParameters(list(got.values())):
            return [(name, first - got[name], first - wanted[name]) for name, first in self.start.named_parameters()]


def language_loss(tokens, labels=None):
    return functools.partial(_language_loss, tokens, tokens if labels is None else labels)


def _language_loss(tokens, labels, model):
    return model(input_ids=tokens, labels=labels).loss


def assert_ran(engine, job):
    assert (engine.zero_optimization_stage(), engine.dp_world_size, engine.global_steps) == (job.stage, RANKS, STEPS)
    assert bool(engine.zero_cpu_offload()) == job.offload
