"""The functions of accelerate that patches handle."""

from ....registry import Seam

CLIP = Seam("accelerate.accelerator:Accelerator.clip_grad_norm_", aliased=False)
