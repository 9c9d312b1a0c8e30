"""Free ZeRO-1's local sums once they have been reduced, so that the next backward pass does not count them again."""

from __future__ import annotations

from typing import Any

from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.zero import Zero, at_boundary, is_zenflow, uses_muon
from . import seams


def _probe() -> None:
    seams.EPILOGUE.expect(uses=["_use_compact_grad_partition_buffer", "_epilogue_ran_this_backward"])
    if "grad_accum" in seams.EPILOGUE.words():
        raise NotNeeded("the local sums are freed as the pass ends")
    Target(f"{seams.OPTIMIZER}.clear_backward_seen_flag").expect(uses=["grad_accum"])


def _keep_other_sums(optimizer: Any, earlier: dict[int, Any]) -> list[int]:
    """Muon's groups have no buffer for their reduced sums, so the next pass would replace them. Returns the groups."""
    if not at_boundary(optimizer) or (uses_muon(optimizer) and not optimizer.cpu_offload):
        return []
    numbers = [n for n in range(len(optimizer.bit16_groups)) if not optimizer._use_compact_grad_partition_buffer(n)]
    for number in () if optimizer.cpu_offload else numbers:  # else the host has them
        own, dtype = optimizer.params_in_partition[number], optimizer.gradient_accumulation_dtype
        optimizer.all_grad_tensors[number] = earlier.get(number) or optimizer.get_all_grad_tensors(own, dtype=dtype)
        if earlier.get(number):
            PATCH.changed_results("under Muon, only the last of several backward calls counted")
    return numbers


def _free_reduced_sums(original: Original, optimizer: Any) -> Any:
    is_compact = optimizer._use_compact_grad_partition_buffer  # whether a group's reduced sums lie elsewhere
    if optimizer._epilogue_ran_this_backward and _FREED.of(optimizer):  # a forward call resets DeepSpeed's flag
        PATCH.changed_results(on_every_rank=False)
    earlier = dict(optimizer.all_grad_tensors)
    result = original(optimizer)
    kept = _keep_other_sums(optimizer, earlier)
    groups = (group for number, group in enumerate(optimizer.bit16_groups) if is_compact(number) or number in kept)
    reduced = [param for group in groups for param in group if param.grad_accum is not None]
    for param in reduced:
        param.grad_accum = None
    _FREED.set(optimizer, bool(reduced))
    return result


def _forget(original: Original, optimizer: Zero, *args: Any, **kwargs: Any) -> Any:
    _FREED.drop(optimizer)
    return original(optimizer, *args, **kwargs)


def _sums_locally(optimizer: Zero) -> bool:
    return optimizer.use_grad_accum_attribute and not is_zenflow(optimizer)


PATCH = Patch(
    id="zero-stage1-recount",
    fault="ZeRO-1 with grad_accum_dtype counts a backward pass again if the next follows with no forward call between",
    affected=">=0.19.8",
    silent=True,
    changes_numbers="with ZeRO-1 and grad_accum_dtype, two backward calls in a row now count once each",
    configs=(
        {"zero_stage": (1,), "precision": ("fp16",), "fp32_sums": (True,)},
        {"zero_stage": (1,), "precision": ("bf16",), "fp32_sums": (True,), "offload": (True,)},
    ),
    only_if="the script calls backward twice with no forward call or step between",
    probe=_probe,
    handlers=(
        Handler(seams.EPILOGUE, _free_reduced_sums, concerns=_sums_locally),
        Handler(seams.STEP, _forget, concerns=_sums_locally),
    ),
)
_FREED = Field(PATCH.id, lambda optimizer: False)
