"""Make `engine.backward(loss)` divide every gradient by the accumulation steps exactly once."""

from __future__ import annotations

from typing import Any

from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from . import seams
from .losses import divided, has_graph
from .output_hooks import MUTABLE_HOOKS
from .output_hooks.division import Division, accumulating
from .output_hooks.graph import hooks_divide_each_once, reach_of
from .output_hooks.miscount import report_miscount


def _probe() -> None:
    if "is_current_graph_registered" in seams.DIVIDE_AT_OUTPUT.words():
        raise NotNeeded("DeepSpeedEngine.backward already divides the loss, and turns the output hooks off")
    seams.BACKWARD.expect(takes=["loss", "retain_graph", "scale_wrt_gas"], uses=["gas_scaled_loss"])


def _divide_once(
    original: Original, engine: Engine, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True
) -> Any:
    steps = engine.gradient_accumulation_steps()
    if (steps == 1 and not accumulating) or not has_graph(loss):
        return original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)
    if not scale_wrt_gas:
        with Division((engine,), steps) as division:
            result = original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=False)
        if division.muted and steps > 1 and _IGNORES_OPTION.of(engine):
            PATCH.changed_results(f"despite scale_wrt_gas=False, gradients were {steps} times too small")
        return result.to(loss.dtype)
    reach = reach_of([loss])
    others = {mark.engine for mark in reach.hooks} - {engine}
    if others:
        return _through_other_engines(original, engine, loss, retain_graph, others)
    if steps == 1:
        return original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=True)
    if not reach.leaves and reach.hooks_should_divide():
        with Division((engine,), steps, reach.hooks) as division:
            result = original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=True)
    else:
        with Division((engine,), steps) as division:
            result = _without_division(original, engine, divided(loss, steps), retain_graph).to(loss.dtype)
    report_miscount(PATCH, reach, division)
    return result


def _through_other_engines(
    original: Original, engine: Engine, loss: Any, retain_graph: bool, others: set[Engine]
) -> Any:
    """As an actor's loss goes through its critic. The hooks of each divide all that lies beneath them."""
    engine._scale_wrt_gas = True
    if hooks_divide_each_once([loss], {engine, *others}):
        return original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=True)
    PATCH.changed_results("gradients that pass through a second engine were not divided by the accumulation steps once")
    steps = engine.gradient_accumulation_steps()
    with Division((engine,), steps):
        return _without_division(original, engine, divided(loss, steps), retain_graph).to(loss.dtype)


def _without_division(original: Original, engine: Engine, root: Any, retain_graph: bool) -> Any:
    try:
        return original(engine, root, retain_graph=retain_graph, scale_wrt_gas=False)
    finally:
        engine._scale_wrt_gas = True  # as the script asked: it also decides for the hooks in other engines' passes


PATCH = Patch(
    id="engine-accumulation-scale",
    fault="engine.backward divides gradients by the accumulation steps twice or never, depending on the model's output",
    affected=">=0.18.3,<0.19.6",
    fixed_in="0.19.6",
    silent=True,
    changes_numbers="gradients that were divided by the accumulation steps twice, or not at all, are divided once",
    upstream=(
        "https://github.com/deepspeedai/DeepSpeed/issues/8245",
        "https://github.com/deepspeedai/DeepSpeed/issues/7724",
    ),
    configs=({"accumulation": (True,)},),
    only_if=(
        "the model returns a loss with its logits or a dataclass, part of the loss bypasses the engine's outputs, "
        "or on 0.18.3 the script passes scale_wrt_gas=False, as Hugging Face's Trainer does"
    ),
    probe=_probe,
    handlers=(Handler(seams.BACKWARD, _divide_once),),
    shares=(MUTABLE_HOOKS,),
)
_IGNORES_OPTION = Field(PATCH.id, lambda engine: not seams.DIVIDE_AT_OUTPUT.used("_scale_wrt_gas"))
