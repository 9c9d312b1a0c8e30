"""What the patches of this process are doing: which are in place, and how often each has acted."""

from __future__ import annotations

import collections
from typing import Any, Callable, Mapping

from .. import log

_protocols: dict[str, Mapping[str, int]] = {}
_counts: collections.Counter[str] = collections.Counter()
_logged: set[str] = set()
on_first_step: list[Callable[..., None]] = []


def note_applied(framework_name: str, protocols: Mapping[str, int]) -> None:
    _protocols[framework_name] = protocols


def applied(framework_name: str) -> Mapping[str, int]:
    """The ids of the framework's patches that are in place, each with its protocol."""
    return _protocols.get(framework_name, {})


def note_first_step(*objects: Any) -> None:
    """Before the first update of an engine or a model, with the framework's objects that take part in it."""
    for listener in on_first_step:
        listener(*objects)


def count(patch_id: str) -> None:
    _counts[patch_id] += 1


def count_change(patch_id: str, effect: str, on_every_rank: bool) -> None:
    _counts[patch_id] += 1
    if patch_id not in _logged:
        _logged.add(patch_id)
        if log.rank() == 0 if on_every_rank else log.is_first_to_say(patch_id):
            log.say(f"{patch_id} changes results: {effect}")


def changed_results() -> list[str]:
    return sorted(_logged)


def report() -> dict[str, int]:
    """The ids of the patches that have acted in this process, each with the number of times."""
    return dict(sorted(_counts.items()))
