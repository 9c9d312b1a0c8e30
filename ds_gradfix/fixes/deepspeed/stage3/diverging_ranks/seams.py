"""The other places at which a ZeRO-3 rank can block on its peers."""

from .....registry import Seam
from ..seams import INIT_CONTEXT, OPTIMIZER

# For `GatheredParameters`, and a parameter that is read outside its module.
GATHER_DIRECTLY = Seam(f"{INIT_CONTEXT}._all_gather")
# For `safe_get_full_grad`, which reads this rank's shard before its collective.
READ_GRADIENT = Seam(f"{OPTIMIZER}.get_fp32_grad_for_param")
DESTROY_GROUP = Seam("torch.distributed.distributed_c10d:destroy_process_group")

# Every function of torch.distributed ends in one of these, whoever has imported or stored it.
_METHODS = """
    allreduce allreduce_coalesced barrier monitored_barrier broadcast gather scatter reduce
    allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced
    all_gather_single all_gather_single_coalesced
    reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced
    reduce_scatter_single reduce_scatter_single_coalesced
    alltoall alltoall_base all_to_all_single
"""
COLLECTIVES = tuple(
    Seam(f"torch.distributed:ProcessGroup.{name}", optional=True, aliased=False) for name in _METHODS.split()
)
