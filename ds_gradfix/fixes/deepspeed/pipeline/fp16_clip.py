"""Let the unfused fp16 optimizer see which gradients are tied copies, and which are shards, when it takes the norm."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.optimizers import Fp16Optimizer
from ....views.wrappers import wrapper_of
from ..precision import seams

_TIED_COPY, _SHARD = ("ds_pipe_replicated",), ("model_parallel", "tensor_model_parallel")


def _probe() -> None:
    if seams.UNFUSED_SHARED_NORM.name in seams.UNFUSED_STEP.words():
        seams.UNFUSED_SHARED_NORM.expect(uses=["ds_pipe_replicated", "is_model_parallel_parameter"])
        raise NotNeeded("the norm goes by the marks on the parameters")
    seams.UNFUSED_STEP.expect(uses=["get_weight_norm", "fp16_groups", "unscale_and_clip_grads"])


def _marks(wrapper: Fp16Optimizer, names: tuple[str, ...]) -> list[tuple[Any, str]]:
    parameters = [parameter for group in wrapper.fp16_groups for parameter in group if parameter.grad is not None]
    return [(parameter, name) for parameter in parameters for name in names if getattr(parameter, name, False)]


def _with_marked_gradients(original: Original, wrapper: Fp16Optimizer, *args: Any, **kwargs: Any) -> Any:
    for parameter, name in _marks(wrapper, _TIED_COPY + _SHARD):
        setattr(parameter.grad, name, True)
    return original(wrapper, *args, **kwargs)


def _report_if_clipped(original: Original, wrapper: Fp16Optimizer, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
    from deepspeed.runtime.utils import bwc_tensor_model_parallel_rank

    telling = _TIED_COPY + _SHARD if bwc_tensor_model_parallel_rank(wrapper.mpu) else _TIED_COPY
    if 0 < wrapper.clip_grad < total_norm / wrapper_of(wrapper).loss_scale() and _marks(wrapper, telling):
        PATCH.changed_results(on_every_rank=False)
    return original(wrapper, total_norm, *args, **kwargs)


def _is_model_parallel(wrapper: Fp16Optimizer) -> bool:
    return wrapper.mpu is not None


PATCH = Patch(
    id="pipeline-fp16-clip",
    fault="fp16 clipping without ZeRO counts a tied weight on each of its stages, and only one tensor-parallel shard",
    affected="<0.20.4",
    silent=True,
    changes_numbers="half-precision clipping without ZeRO now counts tied weights once, and every shard",
    configs=({"precision": ("fp16", "bf16"), "zero_stage": (0,), "clipping": (True,)},),
    only_if="the model has tied pipeline weights or tensor-parallel shards, and the optimizer is not FusedAdam",
    probe=_probe,
    handlers=(
        Handler(seams.UNFUSED_STEP, _with_marked_gradients, concerns=_is_model_parallel),
        Handler(seams.UNFUSED_UNSCALE, _report_if_clipped, concerns=_is_model_parallel),
    ),
)
