"""Which optimizers reduce on a stream of their own. Some accelerators, the CPU among them, order all work anyway."""

from __future__ import annotations

from ....views.stage3 import Stage3
from ....views.zero import Zero


def overlaps(optimizer: Zero) -> bool:
    """False without `contiguous_gradients`, where ZeRO-1/2 waits for the whole device before each reduction."""
    from deepspeed.accelerator import get_accelerator

    has_buffers = optimizer.overlap_comm and optimizer.contiguous_gradients
    return has_buffers and not get_accelerator().resolves_data_dependency()


def stage3_overlaps(optimizer: Stage3) -> bool:
    from deepspeed.accelerator import get_accelerator

    device = get_accelerator()
    return not device.resolves_data_dependency() and optimizer.reduce_and_partition_stream != device.default_stream()
