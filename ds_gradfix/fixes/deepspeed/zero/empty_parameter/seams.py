"""Where the bf16 optimizer takes its parameters, and where a checkpoint lists the others."""

from .....registry import Seam
from ...engine.seams import ENGINE

BF16_INIT = Seam("deepspeed.runtime.bf16_optimizer:BF16_Optimizer.__init__")
LIST_FROZEN = Seam(f"{ENGINE}._get_zero_frozen_param_attributes")
