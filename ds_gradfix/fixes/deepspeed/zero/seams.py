"""The functions of ZeRO stages 1 and 2 that patches handle. Each order is outermost first."""

from ....registry import Seam

OPTIMIZER = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"

STEP = Seam(f"{OPTIMIZER}.step")
UPDATE_SCALE = Seam(f"{OPTIMIZER}._update_scale")
