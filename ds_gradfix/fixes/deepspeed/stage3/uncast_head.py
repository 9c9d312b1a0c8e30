"""Let a layer that DeepSpeed has left in fp32 take the half-precision activations of the model around it.

Casting the layer itself would change jobs that are right: PEFT's adapters stay in fp32 too, and cast their own inputs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ..autocast.present import present_autocast
from ..engine.seams import CONFIGURE_MODEL, ENGINE
from . import seams

if TYPE_CHECKING:
    from torch import Tensor, nn

_CAST = Target(f"{ENGINE}._cast_module_mixed_precision")


def _probe() -> None:
    if not _CAST.exists():
        raise NotNeeded("the engine casts the whole model")
    _CAST.expect(takes=["is_zero_init_model"])


class _Casts:
    """Casts one layer's input up and its result down. It leaves a layer whose first call needs neither."""

    def __init__(self, layer: nn.Module) -> None:
        self._dtype: Any = None
        self._has_acted = False
        self._hooks = layer.register_forward_pre_hook(self._up), layer.register_forward_hook(self._down)

    def _up(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        import torch

        is_half = bool(inputs) and inputs[0].dtype in (torch.float16, torch.bfloat16)
        if is_half and layer.weight.dtype == torch.float32 and not present_autocast():
            PATCH.acted()
            self._dtype, self._has_acted = inputs[0].dtype, True
            return inputs[0].float(), *inputs[1:]
        self._dtype = None
        if not self._has_acted:
            self.remove()
        return None

    def _down(self, layer: nn.Module, inputs: Any, result: Tensor) -> Tensor | None:
        return result.to(self._dtype) if self._dtype else None

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _watch_uncast_layers(original: Original, engine: Engine, model: nn.Module) -> None:
    import torch
    from torch import nn

    original(engine, model)
    if engine.zero_optimization_stage() == 3 and (engine.fp16_enabled() or engine.bfloat16_enabled()):
        kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d  # not their subclasses, which may cast for themselves
        layers = [each for each in model.modules() if type(each) in kinds and each.weight.dtype == torch.float32]
        _CASTS.of(engine).extend(map(_Casts, layers))


def _takes_one_dtype() -> bool:
    return not Target(f"{seams.OPTIMIZER}._partition_dtypes").exists()


def _cast_mixed_weights(original: Original, *args: Any, **kwargs: Any) -> None:
    """This ZeRO-3 asserts that all that it trains has one dtype, so no job that runs is changed."""
    given = seams.INIT.by_name(args, kwargs)
    trained = [p for group in given["init_optimizer"].param_groups for p in group["params"] if p.requires_grad]
    dtypes = {param.dtype for param in trained if hasattr(param, "ds_id")}
    is_offloaded = getattr(given.get("offload_param_config"), "device", "none") != "none"
    if len(dtypes) == 1 and not is_offloaded:
        for param in (each for each in trained if each.dtype not in dtypes):
            PATCH.acted()
            param.data = param.data.to(*dtypes)
    original(*args, **kwargs)


def _remove(every: list[_Casts]) -> None:
    for casts in every:
        casts.remove()


_CASTS: Field[list[_Casts]] = Field("zero-stage3-uncast-head", lambda engine: [], close=_remove)
PATCH = Patch(
    id=_CASTS.owner_id,
    fault="a layer that was built outside zero.Init stays in fp32, and crashes on the model's activations",
    affected=">=0.19.2",
    configs=({"zero_stage": (3,), "precision": ("fp16", "bf16")},),
    only_if="a head or other layer is added to a model that was built under zero.Init",
    probe=_probe,
    handlers=(
        Handler(CONFIGURE_MODEL, _watch_uncast_layers),
        Handler(seams.INIT, _cast_mixed_weights, needed=_takes_one_dtype),
    ),
)
