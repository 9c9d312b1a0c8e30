"""The functions of accelerate that patches handle."""

from ....registry import Seam

_WRAPPERS = "accelerate.utils.deepspeed"

BACKWARD = Seam(f"{_WRAPPERS}:DeepSpeedEngineWrapper.backward", aliased=False)
STEP = Seam(f"{_WRAPPERS}:DeepSpeedOptimizerWrapper.step", aliased=False)
ZERO_GRAD = Seam(f"{_WRAPPERS}:DeepSpeedOptimizerWrapper.zero_grad", aliased=False)
CLIP = Seam("accelerate.accelerator:Accelerator.clip_grad_norm_", aliased=False)
