"""The functions of `pytorch_lightning` that patches handle."""

from ....registry import Seam

BACKWARD = Seam("pytorch_lightning.strategies.strategy:Strategy.backward", aliased=False)
ACCUMULATES = Seam("pytorch_lightning.loops.training_epoch_loop:_TrainingEpochLoop._should_accumulate", aliased=False)
