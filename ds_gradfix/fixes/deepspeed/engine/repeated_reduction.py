"""Keep the size of gradients that the engine reduces a second time before their step.

An average over replicas can be repeated. Experts' gradients are divided by more ranks than are summed, and those of a
sequence's ranks by fewer, so each further reduction would scale the earlier passes again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterator

from ....registry import Field, Handler, Original, Patch, Target
from ....views.engine import Engine
from ..passes import events
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.REDUCE_IN_BUCKETS.expect(uses=["_reduce_non_expert_gradients", "_reduce_expert_gradients"])
    Target(f"{seams.ENGINE}._reduce_non_expert_gradients").expect(uses=["sequence_parallel_size"])
    Target(f"{seams.ENGINE}._reduce_expert_gradients").expect(uses=["_get_data_parallel_group"])


def _is_no_plain_average(engine: Engine) -> bool:
    return not engine.pipeline_parallelism and (engine.has_moe_layers or engine.sequence_parallel_size > 1)


def _held(engine: Engine) -> Iterator[tuple[torch.Tensor, str | None]]:
    """Each gradient, with the name of its group if it is an expert's."""
    from deepspeed.moe.utils import is_moe_param

    if hasattr(engine.optimizer, "get_grads_for_reduction"):
        dense, experts = engine.optimizer.get_grads_for_reduction()
        yield from ((gradient, name) for name, held in {None: dense, **experts}.items() for gradient in held)
        return
    for param in engine.module.parameters():
        if param.requires_grad and param.grad is not None:
            yield param.grad.detach(), param.group_name if is_moe_param(param) else None


def _factors(engine: Engine) -> list[tuple[torch.Tensor, float]]:
    """The gradients that a reduction would scale although all its ranks hold the same values, and by how much."""
    import torch.distributed as dist
    from deepspeed.utils import groups

    by_group: dict[str | None, float] = {None: engine.sequence_parallel_size}
    for name, group in engine.expert_data_parallel_group.items() if engine.has_moe_layers else ():
        by_group[name] = dist.get_world_size(group) / dist.get_world_size(groups._get_data_parallel_group())
    return [(gradient, by_group[name]) for gradient, name in _held(engine) if by_group[name] != 1]


class _Reduced:
    def __init__(self, engine: Engine) -> None:
        self.awaits_step = False
        self.compensated: list[tuple[torch.Tensor, float]] = []  # for a reduction that has not come yet
        self._has_mattered = False

    def compensate(self, engine: Engine) -> None:
        if not self.awaits_step:
            return
        self.awaits_step, self.compensated = False, _factors(engine)
        for gradient, factor in self.compensated:
            gradient.div_(factor)
        # A script may have zeroed them. Looking makes the host wait, so stop once one was not zero.
        self._has_mattered = self._has_mattered or any(each.abs().sum() > 0 for each, _ in self.compensated)
        if self._has_mattered and self.compensated:
            PATCH.changed_results(on_every_rank=False)


def _before_pass(engine: Engine) -> None:
    _REDUCED.of(engine).compensate(engine)


def _around_reduction(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    reduced = _REDUCED.of(engine)
    reduced.compensate(engine)
    result = original(engine, *args, **kwargs)
    reduced.awaits_step, reduced.compensated = True, []
    return result


def _before_update(engine: Engine) -> None:
    reduced = _REDUCED.of(engine)
    for gradient, factor in reduced.compensated:  # left only if the last pass raised before its reduction
        gradient.mul_(factor)
    reduced.awaits_step, reduced.compensated = False, []


PATCH = Patch(
    id="engine-repeated-reduction",
    fault="without ZeRO, each further backward call of a step shrinks experts' gradients, or inflates a sequence's",
    silent=True,
    changes_numbers="with experts or sequence parallelism, all backward calls before one step now count alike",
    configs=({"zero_stage": (0,)}, {"zero_stage": (1,), "precision": ("bf16",), "fp32_sums": (True,)}),
    only_if="the job has experts or sequence parallelism, and calls backward more than once before it calls step",
    probe=_probe,
    handlers=(Handler(seams.REDUCE_IN_BUCKETS, _around_reduction, concerns=_is_no_plain_average),),
    listeners=(
        events.pass_begins.calls(_before_pass, concerns=_is_no_plain_average),
        events.before_update.calls(_before_update, concerns=_is_no_plain_average),
    ),
)
_REDUCED = Field(PATCH.id, _Reduced)
