"""What the probes of DDP and of the gradients' last reductions have in common."""

from __future__ import annotations

import importlib.util

from ...registry import NotNeeded


def expect_distributed_package() -> None:
    """Megatron-DeepSpeed's own `megatron.core` has none."""
    if importlib.util.find_spec("megatron.core.distributed") is None:
        raise NotNeeded("this megatron.core has no package `distributed`, where the fault lies")
