"""Follow each model's passes, and the order of parameters that DeepSpeed records from them."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .....registry import Original
from .....views.stage3 import Coordinator
from .team import free_team

_coordinators: weakref.WeakSet[Coordinator] = weakref.WeakSet()


def start_pass(original: Original, coordinator: Coordinator) -> Any:
    if (team := free_team()) is not None:
        team.callers.count_pass()
        _coordinators.add(coordinator)
    return original(coordinator)


def forget_outdated(original: Original, module: torch.nn.Module, parameter: torch.Tensor) -> Any:
    """A router may first read an expert's weight late in the job. DeepSpeed raises if its order lacks the weight."""
    if id(parameter) not in getattr(module, "_external_params", ()):
        for coordinator in _coordinators:
            if coordinator.is_complete_trace():
                coordinator._invalidate_trace()
    return original(module, parameter)
