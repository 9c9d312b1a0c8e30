"""Which optimizers reduce on a stream of their own. Some accelerators, the CPU among them, order all work anyway."""

from __future__ import annotations

from ....views.stage3 import Stage3
from ....views.zero import Zero


def overlaps(optimizer: Zero) -> bool:
    """False without `contiguous_gradients`, where ZeRO-1/2 waits for the whole device before each reduction."""
    return optimizer.overlap_comm and optimizer.contiguous_gradients and has_streams(optimizer)


def has_streams(optimizer: object) -> bool:
    from deepspeed.accelerator import get_accelerator

    return not get_accelerator().resolves_data_dependency()


def stage3_overlaps(optimizer: Stage3) -> bool:
    from deepspeed.accelerator import get_accelerator

    return has_streams(optimizer) and optimizer.reduce_and_partition_stream != get_accelerator().default_stream()
