"""The function that brings shards into memory at the start of each of ZeRO-3's gathers, and the wait for one."""

from .....registry import Seam

INIT_CONTEXT = "deepspeed.runtime.zero.partition_parameters:Init"
BEFORE_GATHER = Seam(f"{INIT_CONTEXT}._ensure_availability_of_partitioned_params")
WAIT = Seam("deepspeed.runtime.zero.partition_parameters:AllReduceCoalescedHandle.wait", aliased=False)
