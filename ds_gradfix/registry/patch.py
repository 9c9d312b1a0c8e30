"""The records that describe a framework and a patch."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple

from . import activity
from .edits import Edits
from .events import Listener
from .seam import Handler

Probe = Callable[[], object]  # returns if the code has the fault; else raises NotNeeded, Unrecognised or Conflict


class Framework(NamedTuple):
    name: str  # as pip knows it
    module: str  # the end of this module's import triggers the patches
    patches: str  # the package under which every module that defines `PATCH` is a patch
    newest_tested: str
    entry_points: tuple[str, ...] = ()  # functions whose call shows that the job uses the framework
    oldest_tested: str = ""  # no patch has been shown on an older release, which so gets only those that are enabled


class Shared(NamedTuple):
    """Handlers that several patches rely on. They are in place as long as one of those is."""

    id: str
    handlers: tuple[Handler, ...]
    probe: Probe | None = None


class Patch(NamedTuple):
    id: str
    fault: str  # what goes wrong without the patch, in one line
    affected: str = ""  # `packaging` specifiers, with `||` between alternatives and any `<` last; empty for all
    install: Callable[[Edits], None] | None = None  # for what no handler can do, such as changing a constant
    silent: bool = False  # without the patch a job can finish with wrong weights and no error
    changes_numbers: str = ""  # what `changed_results` logs unless it is given the size of the change
    requires: tuple[str, ...] = ()  # patches of the same framework that this one is unsafe or useless without
    default: bool = True
    only_with: tuple[tuple[Framework, str], ...] = ()  # other frameworks, with the releases that the fault needs
    # For `doctor`: the fault needs one of these combinations of config facts, each fact with the values that expose it,
    configs: tuple[Mapping[str, tuple[object, ...]], ...] = ({},)
    only_if: str = ""  # and this of the model or script, which no config shows.
    probe: Probe | None = None
    handlers: tuple[Handler, ...] = ()
    listeners: tuple[Listener, ...] = ()
    shares: tuple[Shared, ...] = ()
    mends: bool = True  # False for one that only saves time or memory
    protocol: int = 0  # set if the patch changes what ranks send, and raised with each change to that
    replaces: tuple[str, ...] = ()  # patches of the same framework that are not needed while this one is on

    @property
    def fixed_in(self) -> str:
        """The first upstream release from which the patch is never needed, if there is one."""
        return self.affected.rpartition("||")[2].partition("<")[2]

    @property
    def parts(self) -> tuple[Patch | Shared, ...]:
        """All that has handlers on the patch's behalf."""
        return (self, *self.shares)

    def acted(self) -> None:
        """Count one occasion on which the patch did what stock would not have done."""
        activity.count(self.id)

    def changed_results(self, size: str = "", *, on_every_rank: bool = True) -> None:
        """Like `acted`, where stock would have gone on with other numbers. The first such occasion is logged."""
        activity.count_change(self.id, size or self.changes_numbers, on_every_rank)
