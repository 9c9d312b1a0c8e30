"""The functions that save and load an engine, as far as patches handle them. Each order is outermost first."""

from ....registry import Seam
from ..engine.seams import ENGINE
from ..stage3.seams import OPTIMIZER as STAGE3

LOAD = Seam(
    f"{ENGINE}.load_checkpoint",
    order=("zero-stage3-diverging-ranks", "backward-pass", "engine-written-weights", "engine-empty-group"),
)
LOAD_PARTITIONS = Seam(f"{ENGINE}._load_zero_checkpoint", order=("engine-bf16-resume", "engine-expert-resume"))

LOAD_MODEL = Seam(
    f"{ENGINE}._load_checkpoint",
    order=(
        "engine-universal-buffers",
        "engine-expert-optimizer",
        "engine-bf16-resume",
        "engine-bf16-optimizer-resume",
        "zero-stage3-resume",
        "zero-stage3-secondary-weights",
    ),
)
LIST_MODEL_FILES = Seam(f"{ENGINE}._get_all_ckpt_names")
LIST_LAYER_FILES = Seam("deepspeed.runtime.pipe.module:PipelineModule.ckpt_layer_path_list")
LIST_PARTITIONS = Seam("deepspeed.utils.zero_to_fp32:get_checkpoint_files", aliased=False)
LOAD_UNIVERSAL = Seam(f"{STAGE3}.load_hp_checkpoint_state_from_checkpoint_dir_stage3")
SAVE_MODEL = Seam(f"{ENGINE}._save_checkpoint")
PICK_MODEL_FILE = Seam("deepspeed.runtime.state_dict_factory:SDLoaderBase.load")
JOIN_PARTITIONS = Seam("deepspeed.runtime.engine:get_fp32_state_dict_from_zero_checkpoint", aliased=False)
REFRESH_BF16 = Seam("deepspeed.runtime.bf16_optimizer:BF16_Optimizer._restore_from_bit16_weights")
PARTITION = Seam("deepspeed.runtime.zero.partition_parameters:Init._partition")
