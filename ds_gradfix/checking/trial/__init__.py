"""A run of the user's command that is there only to be checked, as `ds-gradfix check` makes them."""

from __future__ import annotations

from typing import Any, NamedTuple


class Status(NamedTuple):
    """One rank's latest news."""

    rank: int
    ranks: int
    checks: list[dict[str, Any]]  # the summaries of those that this rank speaks for
    acted: dict[str, int]
    ended: str | None  # why; empty if because all steps are checked
