"""The functions that save and load an engine, as far as patches handle them. Each order is outermost first."""

from ....registry import Seam
from ..engine.seams import ENGINE

LOAD = Seam(
    f"{ENGINE}.load_checkpoint",
    order=("zero-stage3-diverging-ranks", "zero-cleared-gradients", "engine-written-weights", "engine-bf16-resume"),
)
LOAD_PARTITIONS = Seam(f"{ENGINE}._load_zero_checkpoint")
