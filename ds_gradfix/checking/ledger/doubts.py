"""The reasons why a step cannot be judged."""

from __future__ import annotations

import logging
from typing import Any


class Doubts:
    """As a context manager, it turns an error of the check's own into a doubt, so that the job goes on."""

    def __init__(self) -> None:
        self.reasons: list[str] = []
        self.failures: list[str] = []  # the reasons that are errors

    def add(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)

    def clear(self) -> None:
        self.reasons.clear()
        self.failures.clear()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not isinstance(error, Exception):
            return False
        logging.getLogger("ds_gradfix").debug("[ds_gradfix] the check failed", exc_info=error)
        self.failures[:] = self.failures or [f"the check itself failed with {type(error).__name__}: {error!s:.200}"]
        self.add(self.failures[0])
        return True
