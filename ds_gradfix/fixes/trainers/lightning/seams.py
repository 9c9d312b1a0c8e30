"""The functions of `lightning.pytorch` that patches handle."""

from ....registry import Seam

BACKWARD = Seam("lightning.pytorch.strategies.strategy:Strategy.backward", aliased=False)
ZERO_GRAD = Seam("lightning.pytorch.core.module:LightningModule.optimizer_zero_grad", aliased=False)
