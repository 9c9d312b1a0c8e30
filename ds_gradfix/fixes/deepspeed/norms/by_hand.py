"""Honour torch's `clip_grad_norm_` and `clip_grad_value_` where ZeRO has taken the gradients out of `.grad`.

On stock those calls involve no other rank. So they only leave a request, which the engine's update carries out.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

from ....registry import Field, Handler, Original, Patch
from ....views.engine import Engine
from ....views.parameter import Param
from ....views.wrappers import wrapper_of
from ..passes import events
from ..passes.record import live_engines, passes_of
from . import seams
from .gradient_scale import gradient_scale
from .requests import Limit, Scales, as_parameters, clip_norm, clip_values, configured_limit, is_for_the_engine_to_do


def _probe() -> None:
    seams.CLIP_NORM_BY_HAND.expect(starts_with=["parameters", "max_norm", "norm_type"])
    seams.CLIP_VALUES_BY_HAND.expect(starts_with=["parameters", "clip_value"])


class _Requests:
    """Those of one micro-batch: a loop that clips in each asks for one clipping of the step."""

    def __init__(self, engine: Engine) -> None:
        self.micro_step = engine.micro_steps
        self.limit: Limit | None = None
        self.changes: list[Callable[[], bool]] = []

    def close(self) -> None:
        if self.limit is not None:
            self.limit.end()


def _requests_to(engine: Engine) -> _Requests:
    if (earlier := _REQUESTS.get(engine)) is not None and earlier.micro_step != engine.micro_steps:
        _REQUESTS.drop(engine)
    return _REQUESTS.of(engine)


def _engines_hiding(params: list[Param]) -> list[Engine]:
    ids, found = set(map(id, params)), []
    for engine in live_engines():
        passes, wrapper = passes_of(engine), wrapper_of(engine.optimizer)
        has_sums = passes.has_known_sums and passes.step.has_sums and wrapper.holds_sums()
        if has_sums and not ids.isdisjoint(map(id, wrapper.parameters())):
            found.append(engine)
    return found


def _leave_for_the_update(engines: list[Engine], params: list[Param], change: Callable[[Scales], bool]) -> None:
    """The first of the engines to update carries it out for all."""
    scales = dict.fromkeys((param for param in params if param.requires_grad), 1.0)
    for engine in engines:
        own = scales.keys() & wrapper_of(engine.optimizer).parameters()
        scales.update(dict.fromkeys(own, gradient_scale(engine)))
    once = functools.lru_cache(maxsize=None)(functools.partial(change, scales))
    for engine in engines:
        _requests_to(engine).changes.append(once)


def _clip_norm(
    original: Original, parameters: Any, max_norm: Any, norm_type: Any = 2.0, *args: Any, **more: Any
) -> Any:
    if not live_engines():
        return original(parameters, max_norm, norm_type, *args, **more)
    params = as_parameters(parameters)
    engines = _engines_hiding(params)
    if not engines or (limit := float(max_norm)) == math.inf:
        return original(params, max_norm, norm_type, *args, **more)
    engine, requests = engines[0], _requests_to(engines[0])
    is_alone = (
        len(engines) == 1 and not requests.changes and all(param.grad is None for param in _outside(engine, params))
    )
    if not (is_alone and is_for_the_engine_to_do(engine, params, float(norm_type))):
        _leave_for_the_update(engines, params, functools.partial(clip_norm, max_norm=limit, norm_type=float(norm_type)))
    elif limit < configured_limit(engine):
        requests.close()
        requests.limit = Limit(engine, limit)
    return original(params, math.inf, norm_type, *args, **more)  # for the norm that stock returns


def _outside(engine: Engine, params: list[Param]) -> list[Param]:
    others = set(map(id, params)).difference(map(id, wrapper_of(engine.optimizer).parameters()))
    return [param for param in params if id(param) in others] if others else []


def _clip_values(original: Original, parameters: Any, clip_value: Any, *args: Any, **more: Any) -> Any:
    params = as_parameters(parameters)
    if not (engines := _engines_hiding(params)):
        return original(params, clip_value, *args, **more)
    _leave_for_the_update(engines, params, functools.partial(clip_values, most=float(clip_value)))
    return None


def _carry_out(engine: Engine) -> None:
    requests = _REQUESTS.get(engine)
    for change in requests.changes if requests else ():
        if change():
            PATCH.changed_results()


def _end(engine: Engine, was_skipped: bool) -> None:
    if (requests := _REQUESTS.get(engine)) is not None:
        if requests.limit is not None and not was_skipped and requests.limit.has_mattered(engine):
            PATCH.changed_results(f"{requests.limit.description}, as the script's clip_grad_norm_ asks")
        _REQUESTS.drop(engine)


PATCH = Patch(
    id="zero-clipping-by-hand",
    fault="torch's clip_grad_norm_ and clip_grad_value_ do nothing once ZeRO has taken the gradients",
    silent=True,
    changes_numbers="gradients are clipped as the script asks",
    configs=({"zero_stage": (1, 2, 3)}, {"precision": ("bf16",), "fp32_sums": (True,)}),
    only_if="the script clips with torch's functions, and the config does not ask for the same",
    protocol=1,
    probe=_probe,
    handlers=(Handler(seams.CLIP_NORM_BY_HAND, _clip_norm), Handler(seams.CLIP_VALUES_BY_HAND, _clip_values)),
    listeners=(events.before_update.calls(_carry_out), events.after_update.calls(_end)),
)
_REQUESTS = Field(PATCH.id, _Requests, _Requests.close)
