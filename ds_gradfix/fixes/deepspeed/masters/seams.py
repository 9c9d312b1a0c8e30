"""The functions that make, set or save master copies. Each order is outermost first."""

from ....registry import Seam
from ..engine.seams import ENGINE
from ..stage3.seams import OPTIMIZER as STAGE3

# Called with the torch optimizer, just before a wrapper takes it over.
CHOOSE_WRAPPER = Seam(
    f"{ENGINE}._do_optimizer_sanity_check",
    order=("engine-thawed-weights", "engine-added-group", "engine-muon-frozen-group"),
)
COPY_BACK_AT_ONCE = Seam(f"{STAGE3}._can_copy_back_from_cpu_adam", optional=True)
SAVE = Seam(f"{ENGINE}.save_checkpoint")
SET_MASTER = Seam("deepspeed.utils.tensor_fragment:safe_set_full_fp32_param")
SET_LOCAL_MASTER = Seam("deepspeed.utils.tensor_fragment:safe_set_local_fp32_param")
