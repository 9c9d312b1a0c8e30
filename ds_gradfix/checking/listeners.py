"""Who is told of each new check. A trial of `ds-gradfix check` listens from before torch is imported."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from .job import Job
    from .session import Check

listeners: list[Callable[[Check, Job], None]] = []  # each gets a `Job` of its own
