"""Under ZeRO too, let the dynamic loss scale grow only after the step has removed it from the gradients."""

from ....registry import Patch
from ..stage3 import seams as stage3
from ..zero import seams as zero
from .scale_growth import with_late_growth

_PATCH = Patch(
    id="engine-zero-scale-growth",
    fault="fp16 with ZeRO halves the gradients of every step at which the dynamic loss scale grows",
    silent=True,
    configs=({"precision": ("fp16",), "zero_stage": (1, 2, 3), "dynamic_loss_scale": (True,)},),
)
PATCH = with_late_growth(_PATCH, "has_overflow", zero.STEP, stage3.STEP)
