"""The `ds_gradfix` logger, and which process speaks for the job."""

from __future__ import annotations

import os
import sys
from typing import Any, Sequence

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def _distributed() -> Any:
    """`torch.distributed`, if the job has started it."""
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None


def rank() -> int:
    if distributed := _distributed():
        return int(distributed.get_rank())
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if os.environ.get(name, "").isdigit()), 0)


def is_first_to_say(topic: str) -> bool:
    """For news that only some ranks may have. True on one of those that ask."""
    distributed, attempt = _distributed(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if distributed is None:
        return True
    try:
        return bool(distributed.distributed_c10d._get_default_store().add(f"ds_gradfix/{attempt}/said/{topic}", 1) == 1)
    except RuntimeError:  # a backend without a store
        return True


def listed(items: Sequence[object], most: int) -> str:
    """For a message: "a, b and 7 more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def say(message: str) -> None:
    """Logged as a warning, the lowest level that Python shows when logging is not configured."""
    import logging

    logging.getLogger("ds_gradfix").warning("[ds_gradfix] %s", message)
