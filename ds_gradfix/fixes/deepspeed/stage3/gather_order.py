"""Make ZeRO-3 gather parameters that are sharded over different process groups in the same order on every rank."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Collection

from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.parameter import Param
from ....views.stage3 import Coordinator, Stage3, coordinator_of
from . import seams


def _probe() -> None:
    methods = Target(f"{seams.INIT_CONTEXT}._convert_to_deepspeed_param")
    methods.expect(uses=["params_by_group"])
    inner = methods.own_code()[-1].__code__.co_consts
    names = next(code.co_names for code in inner if getattr(code, "co_name", "") == "all_gather_coalesced")
    if "sorted" in names[: names.index("setdefault")]:
        raise NotNeeded("the parameters are already sorted before they are grouped")


def _count_groups(original: Original, optimizer: Stage3, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if len({id(param.ds_process_group) for param in optimizer.module.parameters()}) > 1:
        _HAS_SEVERAL_GROUPS.set(coordinator_of(optimizer), True)


def _in_order(original: Original, coordinator: Coordinator, params: Collection[Param], *args: Any) -> Any:
    """The parameters come as a set, whose order follows their addresses and so differs between ranks."""
    if len({id(param.ds_process_group) for param in params}) > 1:
        PATCH.acted()
    return original(coordinator, sorted(params, key=attrgetter("ds_id")), *args)


_HAS_SEVERAL_GROUPS = Field("zero-stage3-gather-order", lambda coordinator: False)
PATCH = Patch(
    id=_HAS_SEVERAL_GROUPS.owner_id,
    fault="ZeRO-3 ranks start the gathers of different process groups in different orders, which can hang NCCL",
    affected=">=0.19.3,<0.19.9",
    configs=({"zero_stage": (3,)},),
    only_if="the parameters are sharded over several process groups, as experts are under AutoEP",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.INIT, _count_groups),
        Handler(seams.GATHER, _in_order, concerns=_HAS_SEVERAL_GROUPS.of),
    ),
)
