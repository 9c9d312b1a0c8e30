"""One matrix's update, by the installed release's own arithmetic, and the moment at which it is made."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    import torch

MOMENTUM = "momentum_buffer"  # checkpoints hold this key
_PACKAGE = "deepspeed.runtime.zero.muon"


def is_muon(optimizer: object) -> bool:
    """Imports nothing: on some releases, importing Muon takes seconds."""
    module = sys.modules.get(f"{_PACKAGE}.muon_optimizer")
    return module is not None and isinstance(optimizer, module.MuonWithAuxAdam)


@functools.lru_cache(maxsize=None)
def _options_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def update_for(param: torch.Tensor, group: dict[str, Any], gradient: torch.Tensor, momentum: torch.Tensor) -> Any:
    """`gradient` and `momentum` have the parameter's whole shape. The momentum is advanced, the gradient spoilt."""
    function = sys.modules[f"{_PACKAGE}.original_muon"].muon_update
    options = {
        "ns_method": group.get("ns_method", "gram"),
        "is_expert_group": getattr(param, "is_expert_group", False),
        "num_heads": getattr(param, "muon_num_heads", None),
    }
    known = {name: value for name, value in options.items() if name in _options_of(function)}
    return function(gradient, momentum, group["momentum"], **known)


class LastHook:
    """Runs just before a torch optimizer's step, when the gradients are summed, unscaled and clipped."""

    def __init__(self, optimizer: Any, hook: Callable[[Any], None]) -> None:
        self._handle = optimizer.register_step_pre_hook(lambda stepping, args, kwargs: hook(stepping))

    def stay_last(self) -> None:
        """Move behind hooks that were added later: they expect to see gradients, not updates."""
        self._handle.hooks_dict_ref().move_to_end(self._handle.id)

    def remove(self) -> None:
        self._handle.remove()
