"""Clear the padding of ZeRO-3's shards before a fetch by all-reduce, which adds it to the next parameter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Collection

from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.parameter import Param
from . import seams

if TYPE_CHECKING:
    from types import CodeType


def _reads_of(attribute: str, code: CodeType) -> int:
    import dis

    inner = sum(_reads_of(attribute, each) for each in code.co_consts if isinstance(each, type(code)))
    return inner + sum(each.argval == attribute for each in dis.get_instructions(code))


def _probe() -> None:
    gathers = Target(f"{seams.INIT_CONTEXT}._convert_to_deepspeed_param")
    gathers.expect(uses=["use_all_reduce_for_fetch_params", "ds_numel_aligned", seams.BEFORE_GATHER.name])
    if _reads_of("ds_numel_aligned", gathers.own_code()[-1].__code__) > 1:  # the first is for the buffer's size
        raise NotNeeded("each parameter's place in the buffer already includes its padding")


def _fetches_by_all_reduce(context: Any) -> bool:
    return bool(getattr(context, "use_all_reduce_for_fetch_params", False)) and context.num_partitions > 1


def _clear_padding(original: Original, context: Any, params: Collection[Param]) -> Any:
    """Runs at each fetch, because a step or a load writes the padding again from the fp32 copy."""
    result = original(context, params)
    rank, examined = context.get_partition_rank(), _EXAMINED.of(context)
    last = max((param.ds_id for param in params), default=0)
    for param in params:
        shard = param.ds_tensor
        real = max(param.ds_numel - rank * shard.ds_numel, 0)
        if real >= shard.ds_numel or param.ds_id == last or hasattr(shard, "ds_quant_scale"):
            continue
        padding = shard.data[real:]
        if param.ds_id not in examined:  # only once, as looking makes the host wait
            examined.add(param.ds_id)
            if padding.any():
                PATCH.changed_results(on_every_rank=False)
        padding.zero_()
    return result


def _wait_takes_no_options() -> bool:
    return "kwargs" not in seams.WAIT_FOR_FETCH.own_code()[-1].__code__.co_varnames


def _wait(original: Original, handle: Any, **options: Any) -> Any:
    """0.16.3 to 0.17.2 pass an option that only an all-gather's handle takes."""
    if options:
        PATCH.acted()
    return original(handle)


PATCH = Patch(
    id="zero-stage3-fetch-padding",
    fault="stage3_use_all_reduce_for_fetch_params adds uninitialised padding to the weights",
    affected="<0.19.4",
    silent=True,
    changes_numbers="a fetch by all-reduce no longer adds a shard's padding to the next parameter",
    configs=({"zero_stage": (3,), "fetch_by_all_reduce": (True,)},),
    only_if="the number of ranks does not divide a parameter's size",
    probe=_probe,
    handlers=(
        Handler(seams.BEFORE_GATHER, _clear_padding, concerns=_fetches_by_all_reduce),
        Handler(seams.WAIT_FOR_FETCH, _wait, needed=_wait_takes_no_options),
    ),
)
_EXAMINED: Field[set[int]] = Field(PATCH.id, lambda context: set())
