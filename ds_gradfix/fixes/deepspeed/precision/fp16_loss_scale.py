"""Apply the loss scale that the fp16 optimizer wrappers remove at every step."""

from __future__ import annotations

import functools
import math
from typing import Any

from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ....views.optimizers import Fp16Optimizer
from ....views.wrappers import as_fp16_optimizer, wrapper_of
from ..engine import seams as engine_seams
from ..passes import events
from ..passes.weight import Weight, has_graph
from . import seams


def _probe() -> None:
    if "_do_optimizer_backward" in engine_seams.BACKWARD.words() or not engine_seams.DIVIDE_AT_OUTPUT.exists():
        raise NotNeeded("DeepSpeedEngine.backward leaves the pass to the optimizer wrapper, which scales the loss")
    if any(Target(f"{kind}.scale_if_loss").exists() for kind in (seams.FUSED, seams.UNFUSED)):
        raise NotNeeded("the fp16 optimizer wrappers scale the loss as the ZeRO optimizers do")
    engine_seams.BACKWARD.expect(takes=["loss"], uses=["ZeROOptimizer", "scale_if_loss"])
    seams.UNFUSED_UNSCALE.expect(takes=["total_norm"], uses=["cur_scale"])


def _lacks_its_scale(engine: Engine) -> bool:
    return engine.fp16_enabled() and as_fp16_optimizer(engine.optimizer) is not None


def _scale_gradient(engine: Engine, weight: Weight) -> None:
    """Only the gradient is scaled, so the loss that DeepSpeed returns and logs keeps its value."""
    if has_graph(weight.loss):
        weight.widen()
        scale = wrapper_of(engine.optimizer).loss_scale()
        weight.undo.append(weight.loss.register_hook(functools.partial(_scaled, engine, scale)).remove)


def _scaled(engine: Engine, scale: float, grad: Any) -> Any:
    if scale == 1 or _is_scaled_already(engine, scale, grad):
        return grad
    PATCH.changed_results(f"gradients were {scale:,.6g} times too small")
    return grad * scale


def _is_scaled_already(engine: Engine, scale: float, grad: Any) -> bool:
    """A fork, or somebody's wrapper, may scale the loss already. Only the first pass checks, as the host must wait."""
    known = _SCALED_ALREADY.get(engine)
    if known is None:
        seen, steps = float(grad), engine.gradient_accumulation_steps()
        known = seen != 1 and any(math.isclose(seen, scale / by, rel_tol=1e-3) for by in (1, steps))
        _SCALED_ALREADY.set(engine, known)
    return known


def _report_true_norm(original: Original, wrapper: Fp16Optimizer, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
    wrapper._global_grad_norm = total_norm / wrapper_of(wrapper).loss_scale()
    return original(wrapper, total_norm, *args, **kwargs)


PATCH = Patch(
    id="engine-fp16-loss-scale",
    fault="fp16 without ZeRO divides gradients by a loss scale that was never applied",
    affected=">=0.18.3",
    silent=True,
    configs=({"precision": ("fp16",), "zero_stage": (0,)},),
    probe=_probe,
    handlers=(Handler(seams.UNFUSED_UNSCALE, _report_true_norm),),
    listeners=(events.weigh.calls(_scale_gradient, concerns=_lacks_its_scale),),
)
_SCALED_ALREADY: Field[bool] = Field(PATCH.id, bool)
