"""The functions that hand gradients to ZeRO's stream for reductions. Each order is outermost first."""

from ....registry import Seam
from ..stage3.seams import OPTIMIZER as _STAGE3
from ..zero.seams import OPTIMIZER as _ZERO

REDUCE_BUCKETS = Seam(f"{_ZERO}.reduce_ipg_grads", order=("zero-overlap-hook-streams", "zero-overlap-double-buffer"))
STAGE3_FILL_BUCKET = Seam(f"{_STAGE3}._DeepSpeedZeroOptimizer_Stage3__add_grad_to_ipg_bucket")
