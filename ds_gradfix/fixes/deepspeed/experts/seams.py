"""The functions that treat experts apart from other parameters. Each order is outermost first."""

from ....registry import Seam
from ..zero.seams import OPTIMIZER as _ZERO

ZERO_SETTINGS = Seam(f"{_ZERO}._configure_moe_settings")
ZERO_AVERAGE = Seam(f"{_ZERO}.average_tensor", order=("zero-expert-average", "zero-overlap-large-gradient"))
NORM = Seam(
    "deepspeed.runtime.utils:get_norm_with_moe_layers", order=("engine-fused-expert-norm", "engine-cpu-expert-norm")
)
LAYER = Seam("deepspeed.moe.sharded_moe:MOELayer.forward")
