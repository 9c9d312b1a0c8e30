"""The reasons why a step cannot be judged."""

from __future__ import annotations

import logging
import sys
import weakref
from typing import Any, Callable


class Failure(Exception):
    """Its message is ready for the report."""


def as_failure(error: BaseException) -> str:
    if isinstance(error, Failure):
        return str(error)
    logging.getLogger("ds_gradfix").debug("[ds_gradfix] the check failed", exc_info=error)
    return f"the check itself failed with {type(error).__name__}: {error!s:.200}"


class Doubts:
    """As a context manager, it keeps an error of the check's own from the job. The check then ends at its next step."""

    def __init__(self, stop_watching: Callable[[], None]) -> None:
        self._stop_watching = weakref.WeakMethod(stop_watching)  # hooks on the model hold this object
        self.reasons: list[str] = []  # about this step
        self.failure = ""

    def add(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)

    def allow_watching(self) -> bool:
        """Before a backward pass. Compiled autograd would trace the check's hooks, so they are taken off."""
        if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
            self.failure = self.failure or "compiled autograd runs no hook as it is; turn it off for a check"
            if stop_watching := self._stop_watching():
                stop_watching()
        return not self.failure

    def raise_any_failure(self) -> None:
        if self.failure:
            raise Failure(self.failure)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not isinstance(error, Exception):
            return False
        self.failure = self.failure or as_failure(error)
        return True
