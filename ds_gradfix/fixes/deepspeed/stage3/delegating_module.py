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
    """DeepSpeed makes a module's functions unless `hasattr` finds them. So none is in sight until all are made."""
    hidden = _HIDDEN.get(offload)
    if hidden is not None:
        original(offload, module, *args, **kwargs)
        hidden.append((module, _taken_from(module)))
        return
    hidden = _HIDDEN.of(offload)
    try:
        _hiding_the_functions(original, offload, module, *args, **kwargs)
    finally:
        _HIDDEN.drop(offload)
        for each, functions in hidden:  # children first
            if _is_answered_for(each):
                PATCH.acted()
            vars(each).update(functions)


def _taken_from(module: torch.nn.Module) -> dict[str, Any]:
    return {name: vars(module).pop(name) for name in _FUNCTIONS if name in vars(module)}


def _is_answered_for(module: torch.nn.Module) -> bool:
    return _FUNCTIONS[0] not in vars(module) and hasattr(module, _FUNCTIONS[0])


PATCH = Patch(
    id="zero-stage3-delegating-module",
    fault="ZeRO-3 crashes on a module that passes unknown attributes on, as PEFT's modules_to_save do",
    affected=">=0.16.5,<0.19.3",
    upstream=("https://github.com/deepspeedai/DeepSpeed/pull/8144",),
    configs=({"zero_stage": (3,)},),
    only_if="a module's __getattr__ asks the module that it wraps",
    protocol=1,
    probe=_probe,
    handlers=(Handler(seams.HOOK_MODULE, _hiding_the_functions),),
)
_HIDDEN: Field[list[tuple[torch.nn.Module, dict[str, Any]]]] = Field(PATCH.id, lambda offload: [])
