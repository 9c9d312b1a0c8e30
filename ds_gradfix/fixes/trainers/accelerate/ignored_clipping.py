"""Make `accelerator.clip_grad_norm_` clip under DeepSpeed.

On stock `accelerator.backward` has taken the step by then. So the step waits for that call or for `optimizer.step()`,
which is when it comes without DeepSpeed.
"""

from __future__ import annotations

import math
from typing import Any

from ....errors import GradfixError
from ....registry import Field, Handler, Original, Patch
from ....views.engine import Engine
from ....views.trainers import Accelerator, EngineWrapper
from ...deepspeed.norms import requests
from ...deepspeed.norms.gradient_scale import gradient_scale
from . import seams
from .waiting_step import WaitingStep, holding_the_step


def _probe() -> None:
    seams.CLIP.expect(
        uses=["DEEPSPEED"], starts_with=["self", "parameters", "max_norm", "norm_type"], lacks=["gradient_clipping"]
    )
    seams.BACKWARD.expect(uses=["engine", "backward", "step"])
    seams.STEP.expect(lacks=["engine", "optimizer"])


def _backward(original: Original, wrapper: EngineWrapper, *args: Any, **kwargs: Any) -> Any:
    with holding_the_step(wrapper, _STEP.of(wrapper.engine.optimizer)):
        return original(wrapper, *args, **kwargs)


def _take_step(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if (step := _STEP.get(optimizer.optimizer)) is not None:
        step.take()
    return original(optimizer, *args, **kwargs)


def _limit_for(engine: Engine, max_norm: float) -> float:
    """A request replaces DeepSpeed's default, but does not loosen what the config says."""
    is_configured = "gradient_clipping" in engine._config._param_dict
    return min(max_norm, requests.configured_limit(engine)) if is_configured else max_norm


def _refuse_if_too_late(engine: Engine, step: WaitingStep, max_norm: float) -> None:
    """Later steps that are taken early get this limit."""
    applied, step.last_limit = step.last_limit or requests.configured_limit(engine), max_norm
    if max_norm < applied and max_norm < float(vars(engine).get("_global_grad_norm") or 0) < math.inf:
        raise GradfixError(
            f"accelerator.clip_grad_norm_(max_norm={max_norm:g}) came after DeepSpeed had taken the step, unclipped. "
            "Call it straight after accelerator.backward, and call optimizer.step() in every step; or set "
            f'"gradient_clipping": {max_norm:g} in the DeepSpeed config.'
        )


def _clip(original: Original, accelerator: Accelerator, parameters: Any, max_norm: Any, norm_type: Any = 2) -> Any:
    wrapper = getattr(accelerator, "deepspeed_engine_wrapped", None)
    if wrapper is None or (step := _STEP.get(wrapper.engine.optimizer)) is None:
        return original(accelerator, parameters, max_norm, norm_type)
    engine, params = wrapper.engine, requests.as_parameters(parameters)
    limit = math.inf if max_norm is None else float(max_norm)
    if not step.is_waiting:
        if step.was_taken_early:
            _refuse_if_too_late(engine, step, _limit_for(engine, limit))
    elif requests.is_for_the_engine_to_do(engine, params, float(norm_type)):
        step.take(_limit_for(engine, limit))
    else:
        scales = dict.fromkeys((param for param in params if param.requires_grad), gradient_scale(engine))
        norm = requests.norm_of(scales, float(norm_type))
        if requests.scale_down(scales, norm, limit):
            PATCH.changed_results()
        return norm
    return original(accelerator, params, max_norm, norm_type)


PATCH: Patch = Patch(
    id="accelerate-ignored-clipping",
    fault="accelerator.clip_grad_norm_ and max_grad_norm do nothing under DeepSpeed, which clips as its config says",
    silent=True,
    changes_numbers="gradients are clipped as accelerator.clip_grad_norm_ asks",
    only_if="the script asks accelerate for other clipping than gradient_clipping gives",
    probe=_probe,
    handlers=(
        Handler(seams.BACKWARD, _backward),
        Handler(seams.CLIP, _clip),
        Handler(seams.STEP, _take_step),
        Handler(seams.ZERO_GRAD, _take_step),
    ),
)
_STEP = Field(PATCH.id, lambda optimizer: WaitingStep(PATCH.changed_results), close=WaitingStep.take)
