"""Keep the hooks on a model's outputs out of `torch.autograd.grad`, which trains nothing."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, Original, Patch, Target, Unrecognised
from ....views.engine import OutputHookManager, engine_of
from . import seams
from .output_hooks import MUTABLE_HOOKS


def _probe() -> None:
    for path in ("torch.autograd:_is_checkpoint_valid", "torch:_C._current_autograd_node"):
        if not Target(path).exists():
            raise Unrecognised(f"{path} does not exist")


def _accumulates_everywhere() -> bool:
    """A query for the gradient of the output itself looks like a whole pass, except that it ends here."""
    import torch

    if not torch.autograd._is_checkpoint_valid():
        return False
    below = [node for node, _ in getattr(torch._C._current_autograd_node(), "next_functions", ()) if node is not None]
    return not below or any(map(torch._C._will_engine_execute_node, below))


def _make_training_hook(original: Original, manager: OutputHookManager, tensor: Any) -> Any:
    hook, engine = original(manager, tensor), engine_of(manager)
    if engine is None:
        return hook

    def training_hook(grad: Any) -> Any:
        if engine._running_engine_backward or _accumulates_everywhere():
            return hook(grad)
        if (steps := engine.gradient_accumulation_steps()) > 1:
            PATCH.changed_results(f"torch.autograd.grad through the engine's outputs was {steps} times too small")
        else:
            PATCH.acted()
        return grad

    return training_hook


PATCH = Patch(
    id="engine-autograd-grad",
    fault="torch.autograd.grad through the engine's outputs is divided by the accumulation steps, or raises",
    affected=">=0.18.3",
    silent=True,
    changes_numbers="torch.autograd.grad through the engine's outputs is not divided by the accumulation steps",
    requires=("engine-direct-backward",),  # which tells backward(inputs=parameters) from a query
    only_if="the script calls torch.autograd.grad on the engine's output, as a gradient penalty does",
    probe=_probe,
    handlers=(Handler(seams.MAKE_OUTPUT_HOOK, _make_training_hook),),
    shares=(MUTABLE_HOOKS,),
)
