"""What the check needs of a framework."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, ContextManager, Mapping, Protocol

if TYPE_CHECKING:
    import torch.distributed as dist
    from torch import nn

    from ..registry import Edits
    from ..views.layout import Layout, Sharing
    from .hooks import Hooks
    from .judging.evidence import Rules
    from .ledger import Ledger


class Job(Protocol):
    model: Any  # as `audit` takes it

    @property
    def steps_taken(self) -> int:
        """Counts the steps that the optimizer skipped too."""

    def ranks(self) -> dist.ProcessGroup | None:
        """The group that takes the steps together. None is the whole job."""

    def stages(self) -> int: ...

    def roots(self) -> Mapping[str, nn.Module]:
        """By the prefix that their parameters' names get."""

    def reader(self) -> nn.Module | None:
        """The module that is given the data, if this rank has it."""

    def layout(self) -> Layout:
        """Raises `UnknownLayout`."""

    def sharing(self) -> Sharing: ...

    def rules(self) -> Rules:
        """The rules of the step that is about to be taken."""

    def follow_steps(self, edits: Edits, around_step: Callable[..., Any], on_end: Callable[[], object]) -> None:
        """Send optimizer steps to `around_step(original, *args, **kwargs)`. Call `on_end` if the job is destroyed."""

    def follow_backward(self, ledger: Ledger, hooks: Hooks, edits: Edits, at_step_start: bool) -> None:
        """Book gradients as they are produced. Without `at_step_start`, the script may be in the middle of a step."""

    def updating(self, ledger: Ledger, clips: bool, on_ready: Callable[[bool], None]) -> ContextManager[None]:
        """Around one optimizer step: read what it consumes.

        Calls `on_ready` before each part of the update that all ranks are sure to make, with whether it is the last.
        """

    def runs_foreign_code(self) -> bool:
        """Whether the script or another package has put code of its own in the framework's place."""

    def lets_script_at_gradients(self) -> bool:
        """Whether the script has hooks or settings with which it may change gradients on purpose."""

    def monitor(self, worst_error: float) -> None: ...
