"""Keep the hooks on a model's outputs out of `torch.autograd.grad`, which trains nothing."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    import torch
    from deepspeed.runtime.utils import OutputBackwardHookManager

    from ._output_hooks import engine_of, expect_output_hooks

    expect_output_hooks()
    is_whole_pass, current_node = torch.autograd._is_checkpoint_valid, torch._C._current_autograd_node

    def accumulates_everywhere() -> bool:
        """A query for the gradient of the output itself looks like a whole pass, except that it ends here."""
        if not is_whole_pass():
            return False
        below = [node for node, _ in getattr(current_node(), "next_functions", ()) if node is not None]
        return not below or any(map(torch._C._will_engine_execute_node, below))

    def make_training_hook(original: Callable[..., Any], manager: Any, tensor: Any) -> Any:
        hook, engine = original(manager, tensor), engine_of(manager)

        def training_hook(grad: Any) -> Any:
            return hook(grad) if engine._running_engine_backward or accumulates_everywhere() else grad

        return hook if engine is None else training_hook

    edits.wrap(OutputBackwardHookManager, "_make_backward_hook", make_training_hook)


PATCH = Patch(
    id="engine-autograd-grad",
    fault="torch.autograd.grad through the engine's outputs is divided by the accumulation steps, or raises",
    affected=">=0.18.3",
    install=install,
    silent=True,
    changes_numbers="torch.autograd.grad through the engine's outputs is not divided by the accumulation steps",
    requires=("engine-direct-backward",),  # which tells backward(inputs=parameters) from a query
    only_if="the script calls torch.autograd.grad on the engine's output, as a gradient penalty does",
)
