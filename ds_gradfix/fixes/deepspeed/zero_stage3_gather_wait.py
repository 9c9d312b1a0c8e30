"""Make ZeRO-3 wait for every gather that it starts, on backends that finish collectives out of order."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from ...registry import Edits, NotNeeded, Patch


def _one_at_a_time(original: Callable[..., Any], init: Any, params: Sequence[Any], *args: Any, **kwargs: Any) -> None:
    # DeepSpeed waits only for the last of the list. The collectives and their order stay the same.
    on_cpu = str(init.local_device).startswith("cpu")
    for part in [[param] for param in params] if on_cpu else [params]:
        original(init, part, *args, **kwargs)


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
    from deepspeed.runtime.zero.partition_parameters import Init

    from ...registry.shape import expect

    name = "_allgather_params_coalesced"
    if not _picks_a_last_item(expect(Init, name, takes=["param_list"], uses=["launch_handles", "local_device"])):
        raise NotNeeded("every gather is already waited for")
    edits.wrap(Init, name, _one_at_a_time)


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
