"""Which optimizers reduce on a stream of their own."""

from __future__ import annotations

from typing import Any


def overlaps(optimizer: Any) -> bool:
    """Some accelerators, the CPU among them, order their work themselves."""
    from deepspeed.accelerator import get_accelerator

    return bool(optimizer.overlap_comm) and not get_accelerator().resolves_data_dependency()


def overlaps_with_buffers(optimizer: Any) -> bool:
    """Without `contiguous_gradients`, ZeRO-1/2 waits for the whole device before each reduction."""
    return optimizer.contiguous_gradients and overlaps(optimizer)
