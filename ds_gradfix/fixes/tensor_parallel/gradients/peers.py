"""What ranks tell each other besides tensors: that they have the patch, and how long their parts are."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from ....peers.handshake import Handshake
from ....peers.hosts import HostGroup, host_group
from ....registry import Original
from ... import TENSOR_PARALLEL
from . import PATCH

# It covers this patch alone, so that turning other patches on or off later cannot outdate what `post` has said.
HANDSHAKE = Handshake(TENSOR_PARALLEL.name, about=(PATCH.id,))


def post() -> None:
    """Announce the patch as soon as there is a store, since ranks may take turns to load and shard a large model."""
    with contextlib.suppress(RuntimeError):  # a backend without a store is no concern until a shard is built
        if dist.is_available() and dist.is_initialized():
            HANDSHAKE.post(None)


def start_and_post(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    post()
    return result


def lengths_on_all_ranks(length: int, device: torch.device, once: bool = False) -> list[int]:
    """Sent from host to host, so that no rank waits for its GPU. An exchange made only `once` is not worth a group."""
    ranks = HostGroup(None, device) if once else host_group(PATCH.id, None, device)
    return [theirs for (theirs,) in ranks.gather([length])]
