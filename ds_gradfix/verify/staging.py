"""Let gloo carry CUDA tensors, for a GPU on which NCCL refuses to run the ranks.

gloo cannot send a CUDA tensor to a single peer, so all tensors go through the host. That makes the host wait, and so
hides races between streams.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.distributed import ProcessGroup

# Each takes what it writes as its first argument. torch has renamed some, and no release has them all.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter"),
    *("allgather", "_allgather_base", "all_gather_single"),
    *("allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)


def _on_host(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_on_host, value))
    return value.detach().cpu() if torch.is_tensor(value) else value


def _copy_back(value: Any, from_host: Any) -> None:
    if isinstance(value, (list, tuple)):
        for pair in zip(value, from_host):
            _copy_back(*pair)
    elif value.is_cuda:
        value.data.copy_(from_host)


class _Receipt:
    def __init__(self, work: Any, tensors: Any, on_host: Any) -> None:
        self._work, self._tensors, self._on_host = work, tensors, on_host

    def wait(self, *timeout: Any) -> bool:
        if self._work is not None:
            self._work.wait(*timeout)
            _copy_back(self._tensors, self._on_host)
            self._work = None
        return True

    def is_completed(self) -> bool:
        return self._work is None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _staged(name: str) -> Callable[..., Any]:
    original = getattr(ProcessGroup, name)

    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        on_host = _on_host(args)
        work = original(group, *on_host, **kwargs)
        if name == "recv":
            return _Receipt(work, args[0], on_host[0])
        if name != "send":
            work.wait()
            _copy_back(args[0], on_host[0])
        return work

    return method


def stage_through_the_host() -> None:
    """Changes every process group of this process."""
    for name in (*_COLLECTIVES, "send", "recv"):
        if hasattr(ProcessGroup, name):
            setattr(ProcessGroup, name, _staged(name))
