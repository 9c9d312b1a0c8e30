"""Keep observers out of CUDA graphs, and know when a graph has done work that they did not see.

A callable from `make_graphed_callables` hides nothing: it hands its gradients to autograd. A graph that holds a whole
backward pass is replayed without any hook.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch

from ..registry import Original
from ..views.cuda import is_capturing

UNSEEN = "a CUDA graph ran work that no hook can see"


class _Graphs:
    def __init__(self) -> None:
        self.unseen = 0  # grows whenever gradients may have been made or used out of sight
        self._makers = 0
        self._hold_training = False

    def are_being_made(self) -> bool:
        return self._makers > 0 or is_capturing()

    def note_training(self) -> None:
        """A gradient or an optimizer step has come by while `are_being_made`."""
        if not self._makers:
            self._hold_training = True
            self.unseen += 1

    @contextlib.contextmanager
    def making_callables(self) -> Iterator[None]:
        """Around `make_graphed_callables`, whose warm-up passes on sample inputs are no part of the training."""
        self._makers += 1
        try:
            yield
        finally:
            self._makers -= 1

    def replay(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        # Autograd is off in a graphed callable, in compiled code and in inference.
        self.unseen += self._hold_training or torch.is_grad_enabled()
        return original(*args, **kwargs)


GRAPHS = _Graphs()


def outside_graphs(handler: Callable[..., Any], is_step: bool = False) -> Callable[..., Any]:
    """For `Edits.wrap`: while a graph is being made, calls go straight to the original."""

    @functools.wraps(handler)
    def handle(original: Original, *args: Any, **kwargs: Any) -> Any:
        if not GRAPHS.are_being_made():
            return handler(original, *args, **kwargs)
        if is_step:
            GRAPHS.note_training()
        return original(*args, **kwargs)

    return handle
