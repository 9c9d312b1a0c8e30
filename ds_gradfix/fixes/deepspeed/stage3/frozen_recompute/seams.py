"""The function of torch's non-reentrant checkpoint that runs after each recomputation."""

from .....registry import Seam

CHECK_RECOMPUTED = Seam("torch.utils.checkpoint:_CheckpointFrame.check_recomputed_tensors_match", aliased=False)
