"""The `ds_gradfix` logger, and which process speaks for the job."""

from __future__ import annotations

import os
import sys

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if os.environ.get(name, "").isdigit()), 0)


def say(message: str) -> None:
    """Logged as a warning, the lowest level that Python shows when logging is not configured."""
    import logging

    logging.getLogger("ds_gradfix").warning("[ds_gradfix] %s", message)
