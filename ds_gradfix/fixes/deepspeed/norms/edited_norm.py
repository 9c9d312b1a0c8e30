"""With offload, measure a gradient again after the script has set it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Callable, Iterable

from ....peers.job import current_job
from ....registry import Field, Handler, Original, Patch, Seam
from ....views.parameter import Param
from ....views.stage3 import Stage3
from ....views.zero import AnyZero, Zero, host_gradient, offloads
from . import seams

if TYPE_CHECKING:
    import torch

_PART = 2**24  # elements that are converted to fp64 at a time


def _probe() -> None:
    seams.ZERO_HOST_NORM.expect(starts_with=["self", "params"], uses=["norm_for_param_grads"])
    seams.ZERO_SET_GRADIENT.expect(uses=["_hp_mapping"], lacks=["norm_for_param_grads"])


def _store(optimizer: AnyZero, param: Param, gradient: torch.Tensor) -> None:
    import torch

    number = optimizer.get_param_id(param)
    old = float(optimizer.norm_for_param_grads.get(number, 0))
    new = torch.stack([part.double().norm() for part in gradient.split(_PART)]).norm()
    if math.isclose(old, new, rel_tol=1e-6):  # unchanged: keep the old norm, so that rounding stays the same
        return
    optimizer.norm_for_param_grads[number] = new
    if optimizer.clip_grad > 0:
        PATCH.changed_results(on_every_rank=False)
    else:
        PATCH.acted()


def _note_edit(original: Original, param: Any, *args: Any, **kwargs: Any) -> Any:
    """The edit is noted for the whole job, since before 0.17.1 a parameter does not know its optimizer."""
    if getattr(param._hp_mapping, "use_offload", False):
        _EDITED.of(current_job()).add(id(param))
    return original(param, *args, **kwargs)


def _measure_edited(original: Original, optimizer: Zero, params: list[Param]) -> Any:
    edited = _EDITED.of(current_job())
    for param in params if edited else ():
        if id(param) in edited:
            edited.remove(id(param))
            _store(optimizer, param, host_gradient(optimizer, param))
    return original(optimizer, params)


def _measure_stage3(optimizer: Stage3, params: Iterable[Param]) -> None:
    for param in params:
        if param.requires_grad:
            _store(optimizer, param, optimizer.get_local_fp32_grad_for_param(param))


def _set(original: Original, optimizer: Stage3, value: torch.Tensor, param: Param) -> None:
    original(optimizer, value, param)
    _measure_stage3(optimizer, [param])


def _update(original: Original, optimizer: Stage3, update_func: Callable[..., Any], param_list: Any) -> None:
    original(optimizer, update_func, param_list)
    _measure_stage3(optimizer, param_list)


def _for_stage3(seam: Seam, function: Callable[..., None]) -> Handler:
    def keeps_old_norm() -> bool:
        return not {"norm_for_param_grads", "_record_grad_set"} & seam.words()

    return Handler(seam, function, needed=keeps_old_norm, concerns=lambda optimizer: optimizer.offload_optimizer)


PATCH = Patch(
    id="zero-offload-edited-norm",
    fault="with optimizer offload, a gradient that the script has set is clipped by the norm that it had before",
    affected=">=0.15.3",
    silent=True,
    changes_numbers="with offload, the norm and the clipping follow the gradients that the script has set",
    configs=({"zero_stage": (1, 2, 3), "offload": (True,), "clipping": (True,)},),
    only_if="the script calls safe_set_full_grad, safe_set_local_grad or safe_update_full_grad_vectorized",
    probe=_probe,
    handlers=(
        Handler(seams.ZERO_SET_GRADIENT, _note_edit),
        Handler(seams.ZERO_HOST_NORM, _measure_edited, concerns=offloads),
        _for_stage3(seams.STAGE3_SET_GRADIENT, _set),
        _for_stage3(seams.STAGE3_SET_LOCAL_GRADIENT, _set),
        _for_stage3(seams.STAGE3_UPDATE_GRADIENTS, _update),
    ),
)
_EDITED: Field[set[int]] = Field(PATCH.id, lambda job: set())  # by `id`; measuring one too many does no harm
