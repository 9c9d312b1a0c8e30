"""The functions of ZeRO stage 3 that patches handle. Each order is outermost first."""

from ....registry import Seam

OPTIMIZER = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"

STEP = Seam(f"{OPTIMIZER}.step")
UPDATE_SCALE = Seam(f"{OPTIMIZER}._update_scale")
