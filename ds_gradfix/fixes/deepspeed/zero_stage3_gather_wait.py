"""Make ZeRO-3 wait for every gather that it starts, on backends that finish collectives out of order."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch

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
        while self._handles:
            self._handles.pop().wait()


def _waiting_for_all(module: Any, original: Callable[..., Any], init: Any, *args: Any, **kwargs: Any) -> Any:
    if not str(init.local_device).startswith("cpu"):
        return original(init, *args, **kwargs)
    comm, module.dist = module.dist, _JointWait(module.dist)
    try:
        return original(init, *args, **kwargs)
    finally:
        module.dist = comm


def _picks_a_last_item(gather: Any) -> bool:
    """Whether `launch_handles` is indexed with -1. The fix loops over it instead."""
    import dis

    from ...registry.shape import layers

    for layer in layers(gather):
        operands = [step.argval for step in dis.get_instructions(layer)] if hasattr(layer, "__code__") else []
        if ("launch_handles", -1) in zip(operands, operands[1:]):
            return True
    return False


def install(edits: Edits) -> None:
    from deepspeed.runtime.zero import partition_parameters

    from ...registry.shape import expect

    init, name = partition_parameters.Init, "_allgather_params_coalesced"
    if not _picks_a_last_item(expect(init, name, takes=["param_list"], uses=["launch_handles", "local_device"])):
        raise NotNeeded("every gather is already waited for")
    expect(init, name, uses=["dist", *_GATHERS])
    edits.wrap(init, name, functools.partial(_waiting_for_all, partition_parameters))


PATCH = Patch(
    id="zero-stage3-gather-wait",
    fault="on gloo, ZeRO-3 can read gathered parameters before they have arrived",
    affected="<0.19.8",
    fixed_in="0.19.8",
    install=install,
    silent=True,
    configs=({"zero_stage": (3,)},),
    only_if="the job trains on the CPU, on several ranks",
)
