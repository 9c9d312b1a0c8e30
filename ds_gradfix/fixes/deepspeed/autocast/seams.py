"""The functions that `torch_autocast` changes. Each order is outermost first."""

from ....registry import Seam
from ..engine.seams import ENGINE

_BASE = "deepspeed.runtime.base_optimizer:ZeROOptimizer"
_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator"

BUILD_ZERO = Seam(
    f"{ENGINE}._configure_zero_optimizer", order=("zero-predivide", "zero-autocast-scaler", "zero-autocast-leak")
)
RUN_BACKWARD = Seam(f"{ENGINE}._do_optimizer_backward", order=("engine-autocast-loss-scale", "zero-autocast-scaler"))
BUCKET_DTYPE = Seam(f"{_BASE}.get_param_comm_dtype")
REPORT_BUCKETS = Seam(f"{_BASE}.report_ipg_memory_usage")
GATHER_TOGETHER = Seam(f"{_COORDINATOR}._PartitionedParameterCoordinator__all_gather_params_")
