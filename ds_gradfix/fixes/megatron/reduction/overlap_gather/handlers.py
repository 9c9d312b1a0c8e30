"""Route the launches of DDP's overlapped gathers through `Gathers`, and end them all before any reduction begins."""

from __future__ import annotations

from typing import Any

import torch

from .....errors import GradfixError
from .....registry import Field, Original
from .....views.megatron import GatheredGroup, bucket_groups_by_kind
from . import PATCH
from .gathers import Gathers, is_pending


def _new_gathers(model: Any) -> list[Gathers]:
    kinds: list[Any] = bucket_groups_by_kind(model) if model.ddp_config.overlap_param_gather else []
    found = [Gathers(groups) for groups in kinds]
    for gathers in found:
        for group in gathers.order:
            _OF_GROUP.set(group, gathers)
    return found


_OF_MODEL = Field(PATCH.id, _new_gathers)
# `Gathers` refers back to the bucket group. The cycle costs nothing, since DDP's own hooks already form one.
_OF_GROUP: Field[Gathers | None] = Field(PATCH.id, lambda group: None)


def build(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    _OF_MODEL.of(model)


def gather_in_order(original: Original, group: GatheredGroup, skip_next_bucket_dispatch: bool = False) -> Any:
    gathers = _OF_GROUP.of(group)
    if gathers is None or gathers.is_settling:
        return original(group, skip_next_bucket_dispatch)
    if not is_pending(group):
        gathers.unasked.discard(group)
        return None
    gathers.launch_up_to(group)
    result = original(group, True)
    if not skip_next_bucket_dispatch:
        gathers.launch_after(group)
    return result


def _settle(gathers: Gathers) -> None:
    if gathers.has_left_the_order():
        PATCH.acted()
    gathers.settle()


def forward(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Settle here if possible: the next chunk's gathers, and the loss function's collectives, come next."""
    kinds = _OF_MODEL.of(model)
    output = original(model, *args, **kwargs)
    for gathers in kinds if model.remove_forward_pre_hook_handles else ():
        if gathers.is_open or any(map(is_pending, gathers.order)):
            _settle(gathers)
    return output


def check_gradient(
    original: Original, group: GatheredGroup, param: torch.nn.Parameter, *args: Any, **kwargs: Any
) -> Any:
    if gathers := _OF_GROUP.of(group):
        if gathers.is_open:  # the script has not called the DDP model, but what it wraps
            _settle(gathers)
        if group in gathers.unasked and gathers.process_group.size() > 1:
            raise GradfixError(
                f"overlap_param_gather: a parameter of shape {tuple(param.shape)} got a gradient although no module of "
                "its bucket was called, so it was read before its new value had been gathered. "
                "Call the module that holds it, or turn overlap_param_gather off."
            )
    return original(group, param, *args, **kwargs)


def start_reductions(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    for gathers in _OF_MODEL.of(model):
        if gathers.is_open:
            _settle(gathers)
    return original(model, *args, **kwargs)


def finish_reductions(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    for gathers in _OF_MODEL.of(model):
        if gathers.is_open:
            _settle(gathers)
        # The schedule can launch the gathers of a model that then never runs, and the optimizer must not overtake them.
        gathers.finish([group for group in gathers.order if group.param_gather_handle is not None])
        if gathers.unasked:
            PATCH.acted()
            gathers.unasked.clear()
    return original(model, *args, **kwargs)
