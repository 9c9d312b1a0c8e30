"""Where ZeRO-3 takes a model on, and the way into a backward pass that accumulates nothing."""

from .....registry import Seam

HOOK_MODEL = Seam("deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload.setup_zero_stage3_hooks")
AUTOGRAD_GRAD = Seam("torch.autograd:grad")
