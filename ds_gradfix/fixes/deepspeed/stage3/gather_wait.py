"""Make ZeRO-3 wait for every gather that it starts, on backends that finish collectives out of order."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ....registry import Handler, NotNeeded, Original, Patch, Unrecognised
from . import seams

_GATHERS = ("all_gather", "all_gather_into_tensor")


class _JointWait:
    """Stands for `deepspeed.comm`, and for the handle of each gather that it starts: a wait covers all of them."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._handles: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._comm, name)
        return functools.partial(self._start, found) if name in _GATHERS else found

    def _start(self, gather: Callable[..., Any], *args: Any, **kwargs: Any) -> _JointWait:
        self._handles.append(gather(*args, **kwargs))
        return self

    def wait(self) -> None:
        if self._handles:
            self._handles.pop().wait()  # stock waits for this one alone
        while self._handles:
            handle = self._handles.pop()
            if not getattr(handle, "is_completed", bool)():
                PATCH.acted()
            handle.wait()


def _waiting_for_all(original: Original, init: Any, *args: Any, **kwargs: Any) -> Any:
    if not str(init.local_device).startswith("cpu"):
        return original(init, *args, **kwargs)
    from deepspeed.runtime.zero import partition_parameters as module

    comm, module.dist = module.dist, _JointWait(module.dist)
    try:
        return original(init, *args, **kwargs)
    finally:
        module.dist = comm


def _probe() -> None:
    seams.GATHER_SEVERAL.expect(takes=["param_list"], uses=["launch_handles", "local_device"])
    operands = seams.GATHER_SEVERAL.operands()
    uses = [after for name, after in zip(operands, operands[1:]) if name == "launch_handles"]
    if -1 in uses:
        seams.GATHER_SEVERAL.expect(uses=["dist", *_GATHERS])
    elif None in uses:  # the start of a loop over them has no operand
        raise NotNeeded("every gather is already waited for")
    else:
        raise Unrecognised("_allgather_params_coalesced waits for its gathers in an unknown way")


PATCH = Patch(
    id="zero-stage3-gather-wait",
    fault="on gloo, ZeRO-3 can read gathered parameters before they have arrived",
    affected="<0.19.8",
    silent=True,
    configs=({"zero_stage": (3,)},),
    only_if="the job trains on the CPU, on several ranks",
    probe=_probe,
    handlers=(Handler(seams.GATHER_SEVERAL, _waiting_for_all),),
)
