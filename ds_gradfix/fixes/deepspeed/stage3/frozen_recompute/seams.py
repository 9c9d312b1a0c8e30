"""What torch's non-reentrant checkpoint runs after each recomputation, and ZeRO-3 before each module in it."""

from .....registry import Seam
from ..seams import OFFLOAD

CHECK_RECOMPUTED = Seam("torch.utils.checkpoint:_CheckpointFrame.check_recomputed_tensors_match", aliased=False)
BEFORE_FORWARD = Seam(f"{OFFLOAD}.pre_sub_module_forward_function")
