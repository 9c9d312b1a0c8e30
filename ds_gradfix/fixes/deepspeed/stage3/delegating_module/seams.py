"""The function by which ZeRO-3 hooks a module, after it has called itself for each child."""

from .....registry import Seam

HOOK_MODULE = Seam("deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload._register_deepspeed_module")
