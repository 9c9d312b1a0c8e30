"""Tell a clear that a script makes as a matter of course from one that is meant to drop a micro-batch.

Loops that came from plain PyTorch call `zero_grad()` in every micro-batch, and rely on ZeRO ignoring it. One that has
gone without before means it.
"""

from __future__ import annotations

from ....errors import GradfixError

_MOST_IN_A_ROW = 10  # steps


class Habit:
    """Of one engine's script, at one place in its loop."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._has_gone_without = False
        self._ignored = 0
        self._first_of_run = self._last_meant = -2  # steps

    def means_a_clear(self, step: int) -> bool:
        if not self._has_gone_without:
            self._ignored += 1
            return False
        self._first_of_run = self._first_of_run if step - self._last_meant <= 1 else step
        self._last_meant = step
        if step - self._first_of_run + 1 >= _MOST_IN_A_ROW:
            raise GradfixError(
                f"the script has cleared the gradients {self._place} in {_MOST_IN_A_ROW} steps in a row, which drops "
                "those micro-batches. If it counts micro-batches itself, its count has left the engine's. Remove that "
                "zero_grad(): the engine clears after each update."
            )
        return True

    def note_no_clear(self) -> None:
        if self._ignored == 1:
            self._ignored += 1
            raise GradfixError(
                f"the script cleared the gradients {self._place} the first time, and not the second. That clear was "
                "taken for one of a loop that always clears, and the micro-batch was kept. To drop a first "
                "micro-batch, leave out its backward pass. To keep it, remove that zero_grad()."
            )
        self._has_gone_without |= not self._ignored


class Habits:
    def __init__(self) -> None:
        # A loop that counts micro-batches itself clears after each update. Once an epoch has ended inside a step, the
        # same call comes between two of the engine's micro-batches, and still means nothing.
        self._idle_call: tuple[object, ...] | None = None
        self.updates_to_watch = 3
        self.between = Habit("between two micro-batches")
        self._before_step = Habit("between backward and step")
        self._before_update = Habit("just before the update")

    def before(self, is_final: bool) -> Habit:
        """At a call of `step`, which updates after a step's final micro-batch."""
        return self._before_update if is_final else self._before_step

    def note_after_update(self, call: tuple[object, ...]) -> None:
        """`call` is empty if there was no clear."""
        self._idle_call = call if self._idle_call in (None, call) else ()

    def is_idle(self, call: tuple[object, ...]) -> bool:
        if not call or call != self._idle_call:
            return False
        self.updates_to_watch = 0  # the two counts have parted, so the next update will not be followed by it
        return True
