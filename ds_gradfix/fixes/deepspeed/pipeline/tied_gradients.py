"""Make every stage that holds a tied weight join the sum of its gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ....errors import GradfixError
from ....registry import Handler, Original, Patch
from ....views.optimizers import Bf16Optimizer
from ....views.parameter import Param
from ....views.pipeline import PipelineEngine
from ....views.zero import Zero
from ..engine.lifetime import confirm_peers
from . import seams

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _probe() -> None:
    seams.REDUCE_TIED.expect(uses=["get_tied_weights_and_groups", "_hp_grad", "grad"])


def _reduce_on_every_stage(original: Original, engine: PipelineEngine) -> None:
    for weight, group in engine.module.get_tied_weights_and_groups():
        confirm_peers(engine)
        optimizer = engine.optimizer
        if engine.using_bf16_optimizer:
            _point_at_the_fp32_sum(cast(Bf16Optimizer, optimizer), weight, group)
        elif getattr(optimizer, "use_grad_accum_attribute", False) and hasattr(weight, "grad_accum"):
            _sum_where_zero_keeps_it(engine, weight, group)
        else:
            _fill_if_absent(weight, group)
    original(engine)


def _stages_with_a_gradient(weight: Param, has_gradient: bool, group: ProcessGroup) -> int:
    """Count the stages, and refuse a weight that is trainable on only some of its stages."""
    from ....peers.hosts import host_group

    stages = host_group(PATCH.id, group, weight.device).gather([weight.requires_grad, has_gradient])
    trainable, with_gradient = (sum(column) for column in zip(*stages))
    if 0 < trainable < group.size():
        raise GradfixError(
            f"a tied weight of shape {tuple(weight.shape)} is frozen on some stages and trainable on others, so its "
            "copies would drift apart. Set requires_grad in the same way on every stage that holds it."
        )
    return with_gradient


def _fill_if_absent(weight: Param, group: ProcessGroup) -> None:
    import torch

    if 0 < _stages_with_a_gradient(weight, weight.grad is not None, group) < group.size():
        PATCH.acted()
    if weight.requires_grad and weight.grad is None:
        weight.grad = torch.zeros_like(weight)


def _point_at_the_fp32_sum(optimizer: Bf16Optimizer, weight: Param, group: ProcessGroup) -> None:
    weight._hp_grad, has_gradient = None, False
    for number, parameters in enumerate(optimizer.bf16_groups):
        for index in (index for index, parameter in enumerate(parameters) if parameter is weight):
            weight._hp_grad = optimizer.fp32_groups_gradients[number][index]
            has_gradient = optimizer.fp32_groups_has_gradients[number][index]
            optimizer.fp32_groups_has_gradients[number][index] = True
    if 0 < _stages_with_a_gradient(weight, has_gradient, group) < group.size() or weight._hp_grad is None:
        PATCH.acted()


def _sum_where_zero_keeps_it(engine: PipelineEngine, weight: Param, group: ProcessGroup) -> None:
    """DeepSpeed looks only in `weight.grad`, which ZeRO has emptied into a sum of another dtype."""
    import torch

    optimizer = cast(Zero, engine.optimizer)
    is_missed = _stages_with_a_gradient(weight, weight.grad_accum is not None, group) and group.size() > 1
    if not weight.requires_grad:
        return
    optimizer.fill_grad_accum_attribute()
    if weight.grad_accum is None:
        weight.grad_accum = torch.zeros_like(weight, dtype=optimizer.gradient_accumulation_dtype)
    torch.distributed.all_reduce(weight.grad_accum, group=group)
    if is_missed:
        PATCH.changed_results("each copy of a tied weight got only its own stage's gradient", on_every_rank=False)


PATCH = Patch(
    id="pipeline-tied-gradients",
    fault="a tied weight that gets a gradient on only some of its stages hangs the job, or misses its sum",
    silent=True,
    configs=({"zero_stage": (0, 1)},),
    only_if="a PipelineModule has a tied weight that some stage does not differentiate, or fp16 is summed in fp32",
    protocol=4,
    probe=_probe,
    handlers=(Handler(seams.REDUCE_TIED, _reduce_on_every_stage),),
)
