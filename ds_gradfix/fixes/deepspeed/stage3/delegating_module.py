"""Give a module that answers for the one it wraps, as PEFT's wrappers do, ZeRO-3 backward hooks of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Field, Handler, NotNeeded, Original, Patch
from . import seams

if TYPE_CHECKING:
    import torch

_FUNCTIONS = ("pre_bwd_fn", "post_bwd_fn")


def _probe() -> None:
    seams.HOOK_MODULE.expect(uses=_FUNCTIONS, starts_with=["self", "module"])
    if "__dict__" in seams.HOOK_MODULE.words():
        raise NotNeeded("each module is asked only for its own hooks")


def _hiding_the_functions(original: Original, offload: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """DeepSpeed skips a module on which `hasattr` finds hook functions, so hide them until every module has its own."""
    is_root = _HIDDEN.get(offload) is None  # `original` recurses into the children
    hidden = _HIDDEN.of(offload)
    try:
        original(offload, module, *args, **kwargs)
        hidden.append((module, {name: vars(module).pop(name) for name in _FUNCTIONS if name in vars(module)}))
    finally:
        if is_root:
            _HIDDEN.drop(offload)
            _put_back(hidden)


def _put_back(hidden: list[tuple[torch.nn.Module, dict[str, Any]]]) -> None:
    for module, functions in hidden:  # children first
        if _FUNCTIONS[0] not in vars(module) and hasattr(module, _FUNCTIONS[0]):  # the wrapped module has answered
            PATCH.acted()
        vars(module).update(functions)


PATCH = Patch(
    id="zero-stage3-delegating-module",
    fault="ZeRO-3 crashes on a module that passes unknown attributes on, as PEFT's modules_to_save do",
    affected=">=0.16.5,<0.19.3",
    configs=({"zero_stage": (3,)},),
    only_if="a module's __getattr__ asks the module that it wraps",
    protocol=1,
    probe=_probe,
    handlers=(Handler(seams.HOOK_MODULE, _hiding_the_functions),),
)
_HIDDEN: Field[list[tuple[torch.nn.Module, dict[str, Any]]]] = Field(PATCH.id, lambda offload: [])
