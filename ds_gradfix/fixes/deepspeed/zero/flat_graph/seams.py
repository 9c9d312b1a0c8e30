"""The function that joins a group's weights into ZeRO-1/2's flat buffer."""

from .....registry import Seam
from ..seams import OPTIMIZER

FLATTEN = Seam(f"{OPTIMIZER}.flatten_dense_tensors_aligned")
