"""Make ZeRO-1/2 reduce CPU gradients when `contiguous_gradients` is off."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from ...registry import Edits, NotNeeded, Patch


def _by_dtype(original: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    if not tensors or tensors[0].device.type != "cpu":
        return original(tensors)
    groups: dict[Any, list[Any]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return list(groups.values())


def install(edits: Edits) -> None:
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.zero import stage_1_and_2

    from ...registry.shape import expect, words
    from ._zero_peers import Peers

    peers = Peers(PATCH.id, protocol="1")

    def confirm_if_used(original: Callable[..., Any], engine: Any) -> Any:
        used = get_accelerator().device_name() == "cpu" and not engine.zero_contiguous_gradients()
        return peers.confirm_at_start(original, engine) if used else original(engine)

    if "torch.{}.FloatTensor" not in words(expect(stage_1_and_2, "split_half_float_double", takes=["tensors"])):
        raise NotNeeded("gradients are already grouped by dtype")
    edits.wrap(stage_1_and_2, "split_half_float_double", _by_dtype)
    edits.wrap(DeepSpeedEngine, "_broadcast_model", confirm_if_used)


PATCH = Patch(
    id="zero-cpu-reduce",
    fault="on the CPU, ZeRO-1/2 without contiguous_gradients never reduces the gradients",
    affected="<0.19.8",
    fixed_in="0.19.8",
    install=install,
    silent=True,
    changes_numbers="on the CPU, ZeRO-1/2 without contiguous_gradients now averages over the ranks",
    configs=({"zero_stage": (1, 2), "offload": (False,)},),
    only_if="the job trains on the CPU, on several ranks, with contiguous_gradients off",
)
