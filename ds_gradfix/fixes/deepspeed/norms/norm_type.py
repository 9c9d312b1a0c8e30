"""Make `clip_grad_norm_` take the p-norm that it is asked for."""

from __future__ import annotations

import math
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ..pipeline.seams import CLIP
from .stand_ins import TAKES, clip_alike, listed, measuring


def _probe() -> None:
    CLIP.expect(starts_with=TAKES, uses=["stack", "pow"])
    if "square" not in CLIP.words():
        raise NotNeeded("clip_grad_norm_ does not square the parameters' norms")


def _clip(original: Original, parameters: Any, max_norm: float, norm_type: Any = 2, mpu: Any = None) -> Any:
    order = float(norm_type)
    if order in (2, math.inf):
        return original(parameters, max_norm, norm_type, mpu)
    trained = [each for each in listed(parameters) if each.grad is not None]
    # DeepSpeed squares each of these, which gives the power that belongs in the sum.
    roots = [measuring(each, each.grad.detach().float().norm(order) ** (order / 2)) for each in trained]
    norm = original(roots, max_norm, norm_type, mpu)
    clip_alike([each.grad for each in trained], norm, max_norm)
    PATCH.changed_results()
    return norm


PATCH = Patch(
    id="engine-clip-norm-type",
    fault="DeepSpeed's clip_grad_norm_ squares each parameter's norm whatever norm_type is",
    affected="<0.19.7",
    silent=True,
    changes_numbers="clip_grad_norm_ returns, and clips by, the norm that norm_type names",
    only_if="the script calls deepspeed.runtime.utils.clip_grad_norm_ with a norm_type other than 2 or inf",
    probe=_probe,
    handlers=(Handler(CLIP, _clip),),
)
