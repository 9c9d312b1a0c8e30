"""Give each of ZeRO-3's parameter groups its own settings and count of steps from a universal checkpoint."""

from __future__ import annotations

import copy
import os
from typing import Any

from ....errors import GradfixError
from ....registry import Handler, NotNeeded, Original, Patch
from . import seams


def _probe() -> None:
    if "match_universal_param_groups" in seams.LOAD_UNIVERSAL.words():
        raise NotNeeded("the groups are matched one by one")
    seams.LOAD_UNIVERSAL.expect(starts_with=["self", "checkpoint_dir"], uses=["state_step", "param_groups"])


def _saved_groups(folder: str) -> list[dict[str, Any]]:
    import torch

    path = os.path.join(folder, "zero", "optimizer_state.pt")
    state = torch.load(path, map_location="cpu", weights_only=False, mmap=True)
    return list(state["optimizer_state_dict"]["param_groups"])


def _restore_each_group(original: Original, zero: Any, checkpoint_dir: str) -> Any:
    result = original(zero, checkpoint_dir)
    inner = zero.optimizer
    counts = [state for state in inner.state.values() if "step" in state]
    if len({id(state["step"]) for state in counts}) < len(counts) and hasattr(counts[0]["step"], "add_"):
        PATCH.changed_results("Adam's count of steps was advanced once for each group in every step")
        for state in counts:  # they share one tensor, which each group's step advances in place
            state["step"] = copy.deepcopy(state["step"])
    saved = _saved_groups(checkpoint_dir) if len(inner.param_groups) > 1 else []
    settings = [{name: value for name, value in group.items() if name != "params"} for group in saved]
    if len(settings) > 1 and len(settings) != len(inner.param_groups):
        raise GradfixError(
            f"the universal checkpoint has {len(settings)} parameter groups, and the optimizer has another number, so "
            "nothing shows which settings are whose. Build the optimizer with the groups that it was saved with."
        )
    for group, own in zip(inner.param_groups, settings):
        if repr(own) != repr(settings[0]):
            PATCH.changed_results()
            group.update(copy.deepcopy(own))
    return result


PATCH = Patch(
    id="zero-stage3-universal-groups",
    fault="ZeRO-3 resumes from a universal checkpoint with the first group's learning rate and decay for every group",
    affected=">=0.18.0,<0.20.4",
    silent=True,
    changes_numbers="after a universal checkpoint, each parameter group goes on with its own settings",
    configs=({"zero_stage": (3,)},),
    only_if="the script loads a universal checkpoint of several parameter groups",
    probe=_probe,
    handlers=(Handler(seams.LOAD_UNIVERSAL, _restore_each_group),),
)
