"""Make every stage that holds a tied weight join the sum of its gradients."""

from __future__ import annotations

from typing import Any, Callable

from ...errors import GradfixError
from ...registry import Edits, Patch, shape

PROTOCOL = 1


def _is_trainable_everywhere(weight: Any, group: Any) -> bool:
    import torch

    count = torch.tensor(int(weight.requires_grad), device=weight.device)
    torch.distributed.all_reduce(count, group=group)
    if 0 < int(count) < torch.distributed.get_world_size(group):
        raise GradfixError(
            f"a tied weight of shape {tuple(weight.shape)} is frozen on some stages and trainable on others, so its "
            "copies would drift apart. Set requires_grad in the same way on every stage that holds it."
        )
    return bool(weight.requires_grad)


def _prepare(engine: Any, weight: Any, group: Any) -> None:
    """Put a gradient where DeepSpeed looks for it, or sum it here if the optimizer keeps it elsewhere."""
    import torch

    trainable, optimizer = _is_trainable_everywhere(weight, group), engine.optimizer
    if engine.using_bf16_optimizer:
        weight._hp_grad = None
        for number, parameters in enumerate(optimizer.bf16_groups):
            for index in (index for index, parameter in enumerate(parameters) if parameter is weight):
                weight._hp_grad = optimizer.fp32_groups_gradients[number][index]
                optimizer.fp32_groups_has_gradients[number][index] = True
    elif trainable and getattr(optimizer, "use_grad_accum_attribute", False) and hasattr(weight, "grad_accum"):
        optimizer.fill_grad_accum_attribute()
        if weight.grad_accum is None:
            weight.grad_accum = torch.zeros_like(weight, dtype=optimizer.gradient_accumulation_dtype)
        torch.distributed.all_reduce(weight.grad_accum, group=group)
    elif trainable and weight.grad is None:
        weight.grad = torch.zeros_like(weight)


def install(edits: Edits) -> None:
    from deepspeed.runtime.pipe.engine import PipelineEngine

    from ._pipeline_start import agree_at_start

    shape.expect(PipelineEngine, "_exec_reduce_tied_grads", uses=["get_tied_weights_and_groups", "_hp_grad", "grad"])
    ensure_ready = agree_at_start(edits, PATCH.id, PROTOCOL)

    def reduce_on_every_stage(original: Callable[..., None], engine: Any) -> None:
        ensure_ready(engine)
        for weight, group in engine.module.get_tied_weights_and_groups():
            _prepare(engine, weight, group)
        original(engine)

    edits.wrap(PipelineEngine, "_exec_reduce_tied_grads", reduce_on_every_stage)


PATCH = Patch(
    id="pipeline-tied-gradients",
    fault="a tied weight that gets a gradient on only some of its stages hangs the job, or misses its sum",
    affected="",
    install=install,
    silent=True,
    changes_numbers="only with fp16, ZeRO-1 and fp32 sums, where a tied weight now gets all its stages' gradients",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/5477",),
    configs=({"zero_stage": (0, 1)},),
    only_if="a PipelineModule has a tied weight that some stage does not differentiate, or fp16 is summed in fp32",
)
