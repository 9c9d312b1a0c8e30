"""Train the layers under activation recomputation when everything before them is frozen."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from ... import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    seams.CHECKPOINT.expect(starts_with=["function", "distribute_saved_activations"], uses=["CheckpointFunction"])
    if seams.FP8_CHECKPOINT.exists():
        settings = ["distribute_saved_activations", "get_rng_state_tracker", "tp_group"]
        seams.FP8_CHECKPOINT.expect(starts_with=["forward_func", *settings])


PATCH = Patch(
    id="megatron-frozen-recompute",
    fault="behind a frozen embedding, recomputed layers get no gradient",
    silent=True,
    changes_numbers="recomputed layers behind a frozen embedding now train; before, they got no gradient",
    configs=({"recompute": ("full", "selective")},),
    only_if="layers or MLPs are recomputed and the embedding is frozen, as with LoRA",
    probe=_probe,
    handlers=(Handler(seams.CHECKPOINT, _handlers.checkpoint), Handler(seams.FP8_CHECKPOINT, _handlers.fp8_checkpoint)),
)
