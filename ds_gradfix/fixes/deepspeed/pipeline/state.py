"""What one pipeline patch leaves for another to read."""

from __future__ import annotations

from ....registry import Field

# On the module: set by a forward pass whose checkpoints cannot lose a gradient, and cleared by whoever reads it.
CHECKPOINTS_ADAPTED = Field("pipeline-checkpoint", lambda module: False)
# On the engine, while a schedule runs: no instruction reads the values of an output after sending it.
SENT_OUTPUTS_UNREAD = Field("pipeline-shortcuts", lambda engine: False)
