"""The setting by which a pipeline decides when to print its progress."""

from .....registry import Seam
from ..seams import PIPELINE

INTERVAL = Seam(f"{PIPELINE}.steps_per_print", aliased=False)
