"""The functions of `lightning.pytorch` that patches handle."""

from ....registry import Seam

BACKWARD = Seam("lightning.pytorch.strategies.strategy:Strategy.backward", aliased=False)
ACCUMULATES = Seam("lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop._should_accumulate", aliased=False)
