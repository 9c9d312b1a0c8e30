"""What several patches must know about the gradients that an optimizer holds until its step."""

from __future__ import annotations

from typing import TYPE_CHECKING, AbstractSet, Any, Callable

from ....registry import Field, Shared

if TYPE_CHECKING:
    from ....views.clear_watch import ClearWatch

# Set on the class of an optimizer that stands in for one which leaves the gradients in `.grad`.
FOLLOWS_EVERY_CLEAR = "_gradfix_follows_every_clear"


class Sums:
    def __init__(self, optimizer: Any) -> None:
        self.watch: ClearWatch | None = None  # since the last pass, until its step
        self.awaits_step = False  # whether a clear would drop what the last finished pass has added
        self.roots: Any = None  # of the running pass, if its end will be the end of this optimizer's
        self.is_bare = False  # a pass that no engine has started is running, and this one's engine has not seen it
        self.is_unnoticed = False  # a pass that the engine has not seen begin is running, and leaves `.grad` as it is
        # Whether unpatched DeepSpeed would lose the last pass when another starts. For the log.
        self.stock_drops_them: Callable[[Any], bool] = lambda optimizer: False
        self.on_lost_pass: list[Callable[[], None]] = []  # for records that follow a pass from gradient to gradient
        self.before_discard: Callable[[], None] = lambda: None  # it may wait until the peers get this far
        # Tells whoever orders the gradients that these come at the end of each pass. All ranks must call it alike.
        self.expect_last: Callable[[AbstractSet[int]], None] = lambda numbers: None

    def keep_pass_in_grad(self) -> None:
        """Until the end of the running pass, if that is followed."""
        self.is_unnoticed |= self.is_bare

    def stop_watching(self) -> None:
        if self.watch is not None:
            self.watch.close()
        self.watch, self.awaits_step = None, False


KNOWN_SUMS = Shared(id="zero-sums", handlers=())
SUMS = Field(KNOWN_SUMS.id, Sums, close=Sums.stop_watching)
