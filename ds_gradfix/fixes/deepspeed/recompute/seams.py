"""The functions of DeepSpeed's activation checkpointing that patches handle."""

from ....registry import Seam

MODULE = "deepspeed.runtime.activation_checkpointing.checkpointing"

FORWARD = Seam(f"{MODULE}:CheckpointFunction.forward", aliased=False)
BACKWARD = Seam(f"{MODULE}:CheckpointFunction.backward", aliased=False)
NON_REENTRANT = Seam(f"{MODULE}:non_reentrant_checkpoint")
