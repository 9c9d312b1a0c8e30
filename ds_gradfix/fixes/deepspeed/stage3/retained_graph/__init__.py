"""Let ZeRO-3 gather and release the weights in every backward pass over a retained graph.

Each module counts the outputs and inputs of its forward, and backward uses those counts up. They are given back after a
pass that keeps its graph.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Callable

from .....registry import Handler, Original, Patch, Target, Unrecognised
from ...engine import seams as engine_seams
from . import seams

if TYPE_CHECKING:
    import torch

_GATHERS, _RELEASES = "applied_pre_backward_ref_cnt", "ds_grads_remaining"
_OFFLOAD = "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload"
_models: list[Callable[[], Any]] = []  # weak references


def _probe() -> None:
    for name in ("_register_deepspeed_module", "_register_hooks_recursively"):
        if (register := Target(f"{_OFFLOAD}.{name}")).exists():
            register.expect(uses=[_GATHERS, _RELEASES])
            return
    raise Unrecognised("ZeRO-3 hooks its modules in an unknown way")


def _note_model(original: Original, offload: Any) -> Any:
    others = [known for known in _models if known() is not None and known() is not offload.module]
    _models[:] = [*others, weakref.ref(offload.module)]
    return original(offload)


class _Counts:
    """A model's counts as they were before a pass."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        states = [vars(module) for module in model.modules()]
        self._before = [(state, key, state[key]) for state in states for key in (_GATHERS, _RELEASES) if key in state]

    def give_back(self) -> None:
        used = [(state, key, before, state[key]) for state, key, before in self._before if state[key] < before]
        if not used:
            return
        PATCH.acted()
        for state, key, before, _ in used:
            state[key] = before

        def take_back_unused(*_: Any) -> None:
            """0.16.0 to 0.16.7 add the next forward's inputs to the count, and would never release the weights."""
            hook.remove()
            for state, key, before, after in used:
                if key == _RELEASES and state[key] == before:
                    state[key] = after

        hook = self._model.register_forward_pre_hook(take_back_unused, prepend=True)


def _keeping_counts(original: Original, position: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`position` is that of `retain_graph`. `create_graph` follows it, and is its default."""
    given = dict(zip(("retain_graph", "create_graph"), args[position:]), **kwargs)
    retains = given.get("create_graph") if given.get("retain_graph") is None else given["retain_graph"]
    counts = [_Counts(model) for known in _models if (model := known()) is not None] if retains else ()
    try:
        return original(*args, **kwargs)
    finally:
        for each in counts:
            each.give_back()


def _backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    return _keeping_counts(original, 2, args, kwargs) if _models else original(*args, **kwargs)


def _grad(original: Original, *args: Any, **kwargs: Any) -> Any:
    return _keeping_counts(original, 3, args, kwargs) if _models else original(*args, **kwargs)


PATCH = Patch(
    id="zero-stage3-retained-graph",
    fault="with ZeRO-3, a second backward pass over a retained graph crashes on released weights",
    affected="",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/3539",),
    requires=("zero-stage3-sums",),  # or the second pass would overwrite the first one's gradients
    configs=({"zero_stage": (3,)},),
    only_if="the script passes retain_graph=True, and goes through that graph again",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.HOOK_MODEL, _note_model),
        Handler(engine_seams.AUTOGRAD_BACKWARD, _backward),
        Handler(seams.AUTOGRAD_GRAD, _grad),
    ),
)
