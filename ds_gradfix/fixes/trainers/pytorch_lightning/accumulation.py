"""Make `accumulate_grad_batches` average under DeepSpeed, for `pytorch_lightning`."""

from ..lightning_accumulation import Accumulation
from . import seams

PATCH = Accumulation("pytorch-lightning-accumulation", "pytorch_lightning", seams.BACKWARD, seams.ACCUMULATES).patch
