"""The job's default process group: state that must end with it, and how long it lets a rank wait."""

from __future__ import annotations

import contextlib
import types
import weakref
from typing import TYPE_CHECKING, Any, Callable, Generic, Tuple, TypeVar

if TYPE_CHECKING:
    import datetime

State = TypeVar("State")
Ranks = Tuple[int, ...]


class PerDefaultGroup(Generic[State]):
    """Call it for the state of the current default group, which `create` makes at the first call.

    A process can destroy that group and join another, where the same ranks are other processes.
    """

    def __init__(self, create: Callable[[], State]) -> None:
        self._create = create
        self._states: weakref.WeakKeyDictionary[Any, State] = weakref.WeakKeyDictionary()

    def __call__(self) -> State:
        import torch.distributed as dist

        world = dist.distributed_c10d._get_default_group()
        if world not in self._states:
            self._states[world] = self._create()
        return self._states[world]


# What a `Field` is kept on when it belongs to the whole job.
current_job = PerDefaultGroup(types.SimpleNamespace)


def is_dry_run() -> bool:
    """On torch's `fake` backend one process plays one rank, and nothing answers for the others."""
    import torch.distributed as dist

    return bool(dist.is_initialized() and dist.get_backend() == "fake")


def _store_for_one() -> Any:
    import torch.distributed as dist

    return dist.HashStore()


_dry_runs_store = PerDefaultGroup(_store_for_one)


def job_store() -> Any:
    """The key-value store that all ranks share."""
    import torch.distributed as dist

    return _dry_runs_store() if is_dry_run() else dist.distributed_c10d._get_default_store()


def ranks_of(group: Any) -> Ranks:
    """None is the default group."""
    import torch.distributed as dist

    return tuple(sorted(dist.get_process_group_ranks(group or dist.group.WORLD)))


def job_timeout(group: Any = None) -> datetime.timedelta:
    """The longest wait that the default group, or `group`, allows."""
    import torch
    import torch.distributed as dist

    timeouts = []
    groups: tuple[Any, Any] = (dist.group.WORLD, group or dist.group.WORLD)
    for each in groups:
        for device in getattr(each, "_device_types", None) or [torch.device("cpu"), torch.device("cuda")]:
            with contextlib.suppress(AttributeError, RuntimeError):
                timeouts.append(each._get_backend(device).options._timeout)
    if not timeouts:  # the backend does not say, but torch gives the same timeout to a store that it creates
        timeouts = [dist.constants.default_pg_timeout, job_store().timeout]
    longest: datetime.timedelta = max(timeouts)
    return longest
