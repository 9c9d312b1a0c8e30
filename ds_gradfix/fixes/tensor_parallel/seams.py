"""The functions that the patches of tensor_parallel handle."""

from ...registry import Seam

MAKE_SHARD = Seam("tensor_parallel.shard:make_shard")
DEFAULT_CONFIG = Seam("tensor_parallel.autoconfig:get_default_config")
ALL_REDUCE = Seam("tensor_parallel.communications:DistributedAllReduce.__call__")
ALL_GATHER = Seam("tensor_parallel.communications:DistributedAllGather.__call__")
START_JOB = Seam("torch.distributed:init_process_group", optional=True)
