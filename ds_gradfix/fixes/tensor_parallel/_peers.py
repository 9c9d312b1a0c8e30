"""What ranks tell each other besides tensors: that they have the patch, and how long their parts are."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...boundary.agreement import Agreement
from ...boundary.job import PerDefaultGroup, job_timeout
from ...registry import Edits
from .gradients import PATCH

PROTOCOL = "1"
agreement = PerDefaultGroup(lambda: Agreement(PATCH.id, PROTOCOL))
_host_group = PerDefaultGroup(lambda: dist.new_group(backend="gloo", timeout=job_timeout()))


def post_early(edits: Edits) -> None:
    """Post as soon as there is a store, so that no rank waits while another loads a large model."""

    def post() -> None:
        with contextlib.suppress(RuntimeError):  # a backend without a store is no concern until a shard is built
            if dist.is_initialized():
                agreement()

    def start_and_post(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        post()
        return result

    if dist.is_available():
        edits.wrap(dist, "init_process_group", start_and_post)
        post()


def lengths_on_all_ranks(length: int, device: torch.device | None = None) -> list[int]:
    """Without a `device` they travel between the hosts, so that no rank waits for its GPU."""
    group = None if device is not None else _host_group()
    mine = torch.tensor([length], device=device or "cpu")
    lengths = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(lengths, mine, group=group)
    return list(torch.cat(lengths).tolist())
