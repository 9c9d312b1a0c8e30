"""The functions that make, set or save master copies. Each order is outermost first."""

from ....registry import Seam
from ..engine.seams import ENGINE

# Called with the torch optimizer, just before a wrapper takes it over.
CHOOSE_WRAPPER = Seam(
    f"{ENGINE}._do_optimizer_sanity_check", order=("engine-thawed-weights", "engine-muon-frozen-group")
)
SAVE = Seam(f"{ENGINE}.save_checkpoint")
SET_MASTER = Seam("deepspeed.utils.tensor_fragment:safe_set_full_fp32_param")
SET_LOCAL_MASTER = Seam("deepspeed.utils.tensor_fragment:safe_set_local_fp32_param")
