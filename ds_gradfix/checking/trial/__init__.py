"""A run of the user's command that is there only to be checked, as `ds-gradfix check` makes them."""

from __future__ import annotations

from typing import Any, NamedTuple


class Status(NamedTuple):
    """One rank's latest news."""

    rank: int
    ranks: int
    checks: list[dict[str, Any]]  # a summary of each check that this rank takes part in
    acted: dict[str, int]
    changed: list[str]  # the patches that have changed results
    ended: str | None  # why the rank has stopped: "" if all steps are checked, None while it runs
