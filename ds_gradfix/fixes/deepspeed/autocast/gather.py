"""Let ZeRO-3 gather only parameters of one dtype in each call."""

from __future__ import annotations

from typing import Any, Iterable

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.parameter import Param
from . import seams

_DEFINE_GATHERS = Target("deepspeed.runtime.zero.partition_parameters:Init._convert_to_deepspeed_param")


def _probe() -> None:
    import dis

    _DEFINE_GATHERS.expect(uses=["_all_gather_dtype", "dtype_params"])
    inner = _DEFINE_GATHERS.own_code()[-1].__code__.co_consts
    gather = next(code for code in inner if "dtype_params" in getattr(code, "co_varnames", ()))
    loaded = [each.argval for each in dis.get_instructions(gather) if "LOAD" in each.opname]
    names = [name for value in loaded for name in (value if isinstance(value, tuple) else (value,))]
    if names[names.index("_all_gather_dtype") + 1] != "params":
        raise NotNeeded("each gather is given the parameters of its own dtype")


def _one_dtype_at_a_time(
    original: Original, coordinator: Any, params: Iterable[Param], *args: Any, **kwargs: Any
) -> None:
    by_dtype: dict[str, list[Param]] = {}
    for param in params:
        by_dtype.setdefault(str(getattr(param, "autocast_dtype", param.dtype)), []).append(param)
    if len(by_dtype) > 1:
        PATCH.acted()
    for name in sorted(by_dtype):
        original(coordinator, by_dtype[name], *args, **kwargs)


PATCH = Patch(
    id="zero-stage3-autocast-gather",
    fault="ZeRO-3 gathers parameters of two dtypes twice over, and then asserts that they are still in flight",
    affected=">=0.17.2,<0.17.5",
    configs=({"autocast": ("fp16", "bf16"), "zero_stage": (3,)},),
    only_if="there are several ranks, and the model has layers that autocast leaves in fp32, such as an embedding",
    protocol=1,
    probe=_probe,
    handlers=(Handler(seams.GATHER_TOGETHER, _one_dtype_at_a_time),),
)
