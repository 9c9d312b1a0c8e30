"""Fine-tune a GPTModel with LoRA in a two-stage Megatron-Core pipeline with recomputation, and check it on one rank.

    torchrun --nproc_per_node 2 --master_addr 127.0.0.1 examples/megatron_lora.py

`import ds_gradfix` is all it takes. Set DS_GRADFIX=0 for stock Megatron-Core, which leaves the adapters untrained.
"""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch import nn

import ds_gradfix  # noqa: F401

STAGES, LAYERS, WIDTH, VOCABULARY, LENGTH = 2, 4, 32, 64, 16
MICRO_BATCH, MICRO_BATCHES, LORA_RANK, RATE, TOLERANCE = 2, 4, 4, 1.0, 1e-3
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def start_ranks() -> torch.device:
    if os.environ.get("WORLD_SIZE") != str(STAGES):
        sys.exit(f"Start this script with a launcher, on {STAGES} ranks.\n{__doc__}")
    if torch.cuda.device_count() >= STAGES:  # NCCL needs a GPU for each rank
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        return torch.device("cuda")
    from ds_gradfix.verify.fixtures.megatron import prepare, stand_ins

    prepare(torch.device("cpu"))  # Megatron-Core has no CPU mode
    stand_ins.stand_in_for_training()
    dist.init_process_group("gloo")
    return torch.device("cpu")


class Adapter(nn.Module):
    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        outputs, inputs = linear.weight.shape
        self.down, self.up = nn.Linear(inputs, LORA_RANK, bias=False), nn.Linear(LORA_RANK, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def add_to(self, linear: nn.Module, inputs: Any, results: Any) -> Any:
        output, bias = results
        return output + self.up(self.down(inputs[0])), bias


def build(device: torch.device, stages: int, lora_layers: int, **options: Any) -> Any:
    """This rank's stage of a frozen model, with adapters on the attention and the MLP of its first layers."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=stages)
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    sizes = {
        "num_layers": LAYERS,
        "hidden_size": WIDTH,
        "num_attention_heads": 4,
        "pipeline_model_parallel_size": stages,
    }
    plain = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "pipeline_dtype": torch.float32}
    config = TransformerConfig(**sizes, **plain, **options, use_cpu_initialization=True, init_method_std=0.2)
    stage = parallel_state.get_pipeline_model_parallel_rank()
    ends = {"pre_process": stage == 0, "post_process": stage == stages - 1}
    torch.manual_seed(0)
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH, **ends).requires_grad_(False)
    for layer in model.decoder.layers:
        for linear in (layer.self_attention.linear_qkv, layer.mlp.linear_fc1) * (layer.layer_number <= lora_layers):
            linear.adapter = Adapter(linear)
            linear.register_forward_hook(linear.adapter.add_to)
    return model.to(device)


def weights_of(model: Any) -> dict[str, nn.Parameter]:
    """By names that do not depend on the number of stages."""
    layers = model.decoder.layers
    found = {f"{layer.layer_number}.{name}": each for layer in layers for name, each in layer.named_parameters()}
    return {**found, **{name: each for name, each in model.named_parameters() if ".layers." not in name}}


def token_losses(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(LENGTH, device=tokens.device).repeat(MICRO_BATCH, 1)
    future = (positions[0, None, :] > positions[0, :, None])[None, None]
    return model(tokens[:, :-1], positions, future, labels=tokens[:, 1:].contiguous())


def train_on_one_rank(model: Any, batches: torch.Tensor, steps: int) -> list[float]:
    optimizer, losses = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], RATE), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = sum(token_losses(model, tokens).mean() for tokens in batches) / len(batches)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_in_pipeline(model: Any, batches: torch.Tensor, steps: int) -> Iterator[list[float]]:
    """Yields the losses of each step's micro-batches, on the last stage."""
    from megatron.core import distributed
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func

    config = model.config
    model = distributed.DistributedDataParallel(config, distributed.DistributedDataParallelConfig(), model)
    settings = OptimizerConfig(optimizer="sgd", lr=RATE, sgd_momentum=0.0, weight_decay=0.0, clip_grad=0.0)
    optimizer = get_megatron_optimizer(settings, [model])
    config.finalize_model_grads_func = distributed.finalize_model_grads

    def forward(data: Iterator[torch.Tensor], stage: Any) -> Any:
        return token_losses(stage, next(data)), lambda losses: (losses.mean(), losses.mean().item())

    sizes = {"num_microbatches": len(batches), "seq_length": LENGTH, "micro_batch_size": MICRO_BATCH}
    schedule = partial(get_forward_backward_func(), forward_step_func=forward, model=model, **sizes)
    for _ in range(steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        yield schedule(data_iterator=iter(batches))
        optimizer.step()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, choices=range(2, 101), default=5, metavar="2..100")
    parser.add_argument(
        "--lora-layers", type=int, choices=range(1, LAYERS + 1), default=2, help="counted from the first"
    )
    options, device = parser.parse_args(), start_ranks()
    torch.manual_seed(1)
    batches = torch.randint(VOCABULARY, (MICRO_BATCHES, MICRO_BATCH, LENGTH + 1)).to(device)

    whole = build(device, 1, options.lora_layers)
    first = {name: weight.detach().clone() for name, weight in weights_of(whole).items()}
    wanted_losses, wanted = train_on_one_rank(whole, batches, options.steps), weights_of(whole)

    stage = build(device, STAGES, options.lora_layers, **RECOMPUTE)
    for name, weight in weights_of(stage).items():
        weight.data.copy_(first[name])
    for step, losses in enumerate(train_in_pipeline(stage, batches, options.steps)):
        if losses:
            print(
                f"step {step}: loss {sum(losses) / len(losses):.4f}, on one rank {wanted_losses[step]:.4f}", flush=True
            )

    counts = torch.zeros(3, dtype=torch.int32, device=device)
    for name, weight in weights_of(stage).items():
        if weight.requires_grad:
            is_right = (weight - wanted[name]).norm() <= TOLERANCE * (wanted[name] - first[name]).norm()
            counts += torch.tensor([True, not weight.equal(first[name]), bool(is_right)], device=device)
    dist.all_reduce(counts)
    total, trained, right = counts.tolist()
    if dist.get_rank() == STAGES - 1:
        verdict = "match" if right == total else "DO NOT match"
        print(f"{trained} of {total} adapter weights were trained. The updates {verdict} one rank's.", flush=True)
    dist.barrier()  # or the launcher may end the rank that prints
    dist.destroy_process_group()
    return int(right != total)


if __name__ == "__main__":
    sys.exit(main())
