"""The functions of transformers that patches handle."""

from ....registry import Seam

START_DEEPSPEED = Seam("transformers.integrations.deepspeed:deepspeed_init")
COMPUTE_LOSS = Seam("transformers.trainer:Trainer.compute_loss", aliased=False)
