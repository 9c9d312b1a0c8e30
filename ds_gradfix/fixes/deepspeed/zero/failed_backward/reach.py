"""See whether a backward pass that an engine did not start gives its parameters any gradient."""

from __future__ import annotations

from typing import Any

from .._discard import parameters_of


def _versions(optimizer: Any) -> list[tuple[int, int]]:
    held = (each for param in parameters_of(optimizer) for each in (param.grad, vars(param).get("grad_accum")))
    return [(id(gradient), gradient._version) for gradient in held if gradient is not None]


class Reach:
    """Made before the pass. It looks at no tensor's values."""

    def __init__(self, optimizer: Any) -> None:
        self._before, self._is_hooked = _versions(optimizer), False
        # This option of BF16_Optimizer moves each gradient into the sums at once, and leaves no trace.
        traceless = parameters_of(optimizer) if getattr(optimizer, "immediate_grad_update", False) else ()
        self._hooks = [param.register_hook(self._note) for param in traceless if param.requires_grad]

    def _note(self, gradient: Any) -> None:
        self._is_hooked = True

    def finish(self, optimizer: Any) -> bool:
        for hook in self._hooks:
            hook.remove()
        return self._is_hooked or _versions(optimizer) != self._before
