"""Clip an engine's gradients as a script has asked, wherever DeepSpeed keeps them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, Sequence

from ....errors import GradfixError
from ....registry import Edits
from ....views.engine import Engine
from ....views.parameter import Param
from ....views.wrappers import wrapper_of

if TYPE_CHECKING:
    from torch import Tensor

Scales = Mapping[Param, float]  # the parameters to clip, each with the loss scale that its gradient carries


def as_parameters(parameters: Any) -> list[Param]:
    """Torch's functions take one tensor or several."""
    return [parameters] if hasattr(parameters, "grad") else list(parameters)


def is_for_the_engine_to_do(engine: Engine, params: Sequence[Param], norm_type: float) -> bool:
    """DeepSpeed's own clipping takes the 2-norm of all that it trains."""
    ids, trained = set(map(id, params)), wrapper_of(engine.optimizer).parameters()
    rest = [param for param in trained if id(param) not in ids] if not ids.issuperset(map(id, trained)) else ()
    takes_norm = getattr(engine.optimizer, "compute_grad_norm", True)
    return norm_type == 2 and takes_norm and not any(param.requires_grad for param in rest)


def configured_limit(engine: Engine) -> float:
    return float(engine.gradient_clipping() or math.inf)


class Limit:
    """DeepSpeed's own clipping, at another limit until `end`."""

    def __init__(self, engine: Engine, max_norm: float) -> None:
        self._least, self._edits = min(max_norm, configured_limit(engine)), Edits()
        self.description = f"gradients are clipped at {max_norm:g}" if max_norm < math.inf else "nothing is clipped"
        setting = max_norm if max_norm < math.inf else 0.0
        self._edits.set(engine._config, "gradient_clipping", setting)
        if wrapper_of(engine.optimizer).wraps:
            self._edits.set(engine.optimizer, "clip_grad", setting)

    def has_mattered(self, engine: Engine) -> bool:
        """After the update. Some engines keep no norm."""
        norm = vars(engine).get("_global_grad_norm")
        return norm is None or self._least < float(norm) < math.inf

    def end(self) -> None:
        self._edits.undo()


def _gradients(scales: Scales) -> Iterator[tuple[Param, Tensor]]:
    """One whole gradient at a time. All ranks must take part."""
    from deepspeed.utils import safe_get_full_grad

    return ((param, gradient) for param in scales if (gradient := safe_get_full_grad(param)) is not None)


def _padded(gradient: Tensor) -> Tensor:
    """ZeRO-3 takes a part of equal length for each rank, and runs off the end of a size that they do not divide."""
    from torch import cat, distributed

    return cat([gradient.flatten(), gradient.new_zeros(distributed.get_world_size())])


def _change_each(scales: Scales, change: Callable[[Tensor, float], Tensor]) -> bool:
    """Returns whether any gradient has changed."""
    from deepspeed import utils

    if not hasattr(utils, "safe_set_full_grad"):
        raise GradfixError(
            "the script clips some gradients alone, or not by their 2-norm. Before DeepSpeed 0.15.3 nothing can change "
            'them once ZeRO holds them: clip all by their 2-norm, or set "gradient_clipping" in the config.'
        )
    has_changed = False
    for param, gradient in _gradients(scales):
        if not (changed := change(gradient, scales[param])).equal(gradient):
            utils.safe_set_full_grad(param, _padded(changed) if hasattr(param, "ds_id") else changed)
            has_changed = True
    return has_changed


def norm_of(scales: Scales, norm_type: float) -> float:
    from torch import linalg, stack

    norms = [linalg.vector_norm(each.float(), norm_type) / scales[param] for param, each in _gradients(scales)]
    return float(linalg.vector_norm(stack(norms), norm_type)) if norms else 0.0


def scale_down(scales: Scales, norm: float, max_norm: float) -> bool:
    factor = max_norm / (norm + 1e-6)
    return 0 < factor < 1 and _change_each(scales, lambda gradient, scale: gradient * factor)  # else an overflow


def clip_norm(scales: Scales, max_norm: float, norm_type: float) -> bool:
    return scale_down(scales, norm_of(scales, norm_type), max_norm)


def clip_values(scales: Scales, most: float) -> bool:
    """An overflow stays, so that the step is skipped."""

    def clamped(gradient: Tensor, scale: float) -> Tensor:
        return gradient.clamp(-most * scale, most * scale).where(gradient.isfinite() | (scale == 1), gradient)

    return _change_each(scales, clamped)
