"""Let a stage with nothing to train take part in the optimizer's collectives."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from .. import seams

_placeholders = lazy_module(f"{__name__}.placeholders")


def _probe() -> None:
    seams.CONFIGURE_OPTIMIZER.expect(
        starts_with=["self", "client_optimizer", "model_parameters"],
        uses=["_configure_basic_optimizer", "_configure_zero_optimizer", "_configure_fp16_optimizer"],
    )


PATCH = Patch(
    id="pipeline-idle-stage",
    fault="a stage with nothing to train crashes or hangs under ZeRO-1, fp16 and bf16",
    configs=({"zero_stage": (1,)}, {"zero_stage": (0,), "precision": ("fp16", "bf16")}),
    only_if="a stage of a PipelineModule has no trainable parameter in one of the optimizer's groups",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.CONFIGURE_OPTIMIZER, _placeholders.configure_optimizer),
        Handler(seams.REDUCE_TIED, _placeholders.refuse_thawed_parameters),
    ),
)
