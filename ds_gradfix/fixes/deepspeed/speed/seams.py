"""The functions that only the speed patches handle."""

from ....registry import Seam
from ..zero.seams import OPTIMIZER as _ZERO

SCATTER = Seam("deepspeed.runtime.comm.coalesced_collectives:reduce_scatter_coalesced")
FINISH_GATHER = Seam("deepspeed.runtime.zero.partition_parameters:AllGatherCoalescedHandle.wait", aliased=False)

TEST_GRADIENTS = Seam("deepspeed.runtime.utils:CheckOverflow.has_overflow_serial")
TEST_PARTITION = Seam(f"{_ZERO}.has_overflow_partitioned_grads_serial")
TEST_NORM = Seam("deepspeed.runtime.utils:is_invalid_grad_norm", optional=True)

# One function, renamed in 0.17.1.
TRACK_OVERFLOW = (
    Seam(f"{_ZERO}.update_overflow_tracker_for_param_grad", optional=True),
    Seam(f"{_ZERO}.update_offload_overflow_tracker_for_param_grad", optional=True),
)
