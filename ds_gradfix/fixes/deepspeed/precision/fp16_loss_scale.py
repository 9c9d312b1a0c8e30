"""Apply the loss scale that the fp16 optimizer wrappers remove at every step."""

from __future__ import annotations

import functools
import math
from typing import Any

from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ....views.optimizers import Fp16Wrapper, as_fp16_wrapper, loss_scale_of
from ..engine import seams as engine_seams
from ..engine.losses import divided, has_graph
from . import seams


def _probe() -> None:
    if "_do_optimizer_backward" in engine_seams.BACKWARD.words() or not engine_seams.DIVIDE_AT_OUTPUT.exists():
        raise NotNeeded("DeepSpeedEngine.backward leaves the pass to the optimizer wrapper, which scales the loss")
    if any(Target(f"{kind}.scale_if_loss").exists() for kind in (seams.FUSED, seams.UNFUSED)):
        raise NotNeeded("the fp16 optimizer wrappers scale the loss as the ZeRO optimizers do")
    engine_seams.BACKWARD.expect(takes=["loss"], uses=["ZeROOptimizer", "scale_if_loss"])
    seams.UNFUSED_UNSCALE.expect(takes=["total_norm"], uses=["cur_scale"])


def _scale_gradient(original: Original, engine: Engine, loss: Any, *args: Any, **kwargs: Any) -> Any:
    if not (engine.fp16_enabled() and as_fp16_wrapper(engine.optimizer) and has_graph(loss)):
        return original(engine, loss, *args, **kwargs)
    # Only the gradient is scaled, so the loss that DeepSpeed returns and logs keeps its value.
    root = divided(loss, 1)
    with root.register_hook(functools.partial(_scaled, engine, loss_scale_of(engine.optimizer))):
        return original(engine, root, *args, **kwargs).to(loss.dtype)


def _scaled(engine: Engine, scale: float, grad: Any) -> Any:
    if scale == 1 or _is_scaled_already(engine, scale, grad):
        return grad
    PATCH.changed_results(f"gradients were {scale:,.6g} times too small")
    return grad * scale


def _is_scaled_already(engine: Engine, scale: float, grad: Any) -> bool:
    """A fork, or somebody's wrapper, may hold a fix. The first pass shows that, and is the only one to wait for it."""
    known = _SCALED_ALREADY.get(engine)
    if known is None:
        seen, steps = float(grad), engine.gradient_accumulation_steps()
        known = seen != 1 and any(math.isclose(seen, scale / by, rel_tol=1e-3) for by in (1, steps))
        _SCALED_ALREADY.set(engine, known)
    return known


def _report_true_norm(original: Original, wrapper: Fp16Wrapper, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
    wrapper._global_grad_norm = total_norm / loss_scale_of(wrapper)
    return original(wrapper, total_norm, *args, **kwargs)


PATCH = Patch(
    id="engine-fp16-loss-scale",
    fault="fp16 without ZeRO divides gradients by a loss scale that was never applied",
    affected=">=0.18.3",
    silent=True,
    changes_numbers="with fp16 and no ZeRO, gradients grow by the loss scale, back to their true size",
    upstream=("https://github.com/deepspeedai/DeepSpeed/pull/8393",),
    configs=({"precision": ("fp16",), "zero_stage": (0,)},),
    probe=_probe,
    handlers=(Handler(engine_seams.BACKWARD, _scale_gradient), Handler(seams.UNFUSED_UNSCALE, _report_true_norm)),
)
_SCALED_ALREADY: Field[bool] = Field(PATCH.id, bool)
