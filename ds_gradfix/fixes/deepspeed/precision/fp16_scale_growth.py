"""Let the dynamic loss scale grow after the step has removed it from the gradients, not before."""

from ....registry import Patch
from . import seams
from .scale_growth import with_late_growth

_PATCH = Patch(
    id="engine-fp16-scale-growth",
    fault="fp16 without ZeRO halves the gradients of every step at which the dynamic loss scale grows",
    silent=True,
    configs=({"precision": ("fp16",), "zero_stage": (0,), "dynamic_loss_scale": (True,)},),
)
PATCH = with_late_growth(_PATCH, "skip", seams.FUSED_STEP, seams.UNFUSED_STEP)
