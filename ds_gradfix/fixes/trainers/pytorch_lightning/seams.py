"""The functions of `pytorch_lightning` that patches handle."""

from ....registry import Seam

BACKWARD = Seam("pytorch_lightning.strategies.strategy:Strategy.backward", aliased=False)
ZERO_GRAD = Seam("pytorch_lightning.core.module:LightningModule.optimizer_zero_grad", aliased=False)
