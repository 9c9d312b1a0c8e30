"""Make `accumulate_grad_batches` average under DeepSpeed, for `lightning.pytorch`."""

from ..lightning_accumulation import Accumulation
from . import seams

PATCH = Accumulation("lightning-accumulation", "lightning.pytorch", seams.BACKWARD, seams.ACCUMULATES).patch
