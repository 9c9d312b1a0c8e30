"""The functions in which DeepSpeed sets Muon up, or makes its updates before the step."""

from ....registry import Seam
from ..stage3.seams import OPTIMIZER as STAGE3
from ..zero.seams import OPTIMIZER as ZERO

CHOOSE_MATRICES = Seam("deepspeed:set_optimizer_flags")
ZERO_INIT = Seam(f"{ZERO}.__init__", order=("zero-empty-parameter", "zero-muon-update"))
UPDATE_ON_HOST = Seam(f"{ZERO}._apply_muon_updates_cpu_offload", optional=True)
STAGE3_UPDATE_BUCKET = Seam(f"{STAGE3}._apply_distributed_muon_update", optional=True)
STAGE3_UPDATE_SUMS = Seam(f"{STAGE3}._apply_muon_to_accumulated_grads", optional=True)
STAGE3_LOAD = Seam(f"{STAGE3}._rigid_load_state_dict")
