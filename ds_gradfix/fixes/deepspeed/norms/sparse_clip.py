"""Clip sparse gradients together with the dense ones."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ..pipeline.seams import CLIP
from .stand_ins import TAKES, clip_alike, listed, measuring


def _probe() -> None:
    if {"is_sparse", "coalesce"} & CLIP.words():
        raise NotNeeded("clipping knows about sparse gradients in this build")
    CLIP.expect(starts_with=TAKES, uses=["data", "mul_"])


def _clip(original: Original, parameters: Any, max_norm: float, norm_type: Any = 2, mpu: Any = None) -> Any:
    parameters = listed(parameters)
    sparse = {
        index: each.grad for index, each in enumerate(parameters) if each.grad is not None and each.grad.is_sparse
    }
    for index, gradient in sparse.items():
        # Coalescing the gradient itself would change the rounding of a step that is not clipped.
        values = gradient.coalesce().values().float()
        size = values.norm(float(norm_type)) if values.numel() else values.sum()
        parameters[index] = measuring(parameters[index], size)
    norm = original(parameters, max_norm, norm_type, mpu)
    if sparse and clip_alike([gradient._values() for gradient in sparse.values()], norm, max_norm):
        PATCH.changed_results(on_every_rank=False)
    return norm


PATCH = Patch(
    id="engine-sparse-clip",
    fault="fp32 clipping without ZeRO scales the dense gradients and leaves the sparse ones as they were",
    silent=True,
    changes_numbers="sparse gradients are clipped too",
    configs=({"zero_stage": (0,), "precision": ("fp32",), "clipping": (True,)},),
    only_if="the model has an embedding with sparse=True",
    probe=_probe,
    handlers=(Handler(CLIP, _clip),),
)
