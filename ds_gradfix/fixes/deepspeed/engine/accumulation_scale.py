"""Make `engine.backward(loss)` divide every gradient by the accumulation steps exactly once."""

from __future__ import annotations

import functools

from ....registry import Field, NotNeeded, Patch
from ....views.engine import Engine
from ..passes import OUTPUT_HOOKS, events
from ..passes.graph import Division, hooks_divide_each_once, reach_of
from ..passes.record import live_engines
from ..passes.weight import Weight, has_graph, report_miscount
from . import seams


def _probe() -> None:
    if "is_current_graph_registered" in seams.DIVIDE_AT_OUTPUT.words():
        raise NotNeeded("DeepSpeedEngine.backward already divides the loss, and turns the output hooks off")
    seams.BACKWARD.expect(takes=["loss", "retain_graph", "scale_wrt_gas"], uses=["gas_scaled_loss"])


def _divide_once(engine: Engine, weight: Weight) -> None:
    steps = engine.gradient_accumulation_steps()
    if not has_graph(weight.loss) or all(each.gradient_accumulation_steps() == 1 for each in live_engines()):
        return
    if not weight.asks_for_division():
        weight.own.division = Division(steps)
        weight.reports.append(functools.partial(_report_ignored_option, engine, weight.own.division))
        return
    reach = reach_of([weight.loss])
    if others := {mark.engine for mark in reach.hooks} - {engine}:
        _through_other_engines(engine, weight, others)
    elif steps > 1:
        if not reach.leaves and reach.hooks_should_divide():
            division = weight.own.division = Division(steps, reach.hooks)
        else:
            division = weight.divide_in_place_of_hooks(engine)
        weight.reports.append(functools.partial(report_miscount, PATCH, reach, division))


def _through_other_engines(engine: Engine, weight: Weight, others: set[Engine]) -> None:
    """A loss may pass through other engines, as an actor's through its critic. Each one's hooks divide all beneath."""
    engine._scale_wrt_gas = True
    if not hooks_divide_each_once([weight.loss], {engine, *others}):
        PATCH.changed_results(
            "gradients that pass through a second engine were not divided by the accumulation steps once"
        )
        weight.divide_in_place_of_hooks(engine)


def _report_ignored_option(engine: Engine, division: Division) -> None:
    if division.muted and division.steps > 1 and _IGNORES_OPTION.of(engine):
        PATCH.changed_results(f"despite scale_wrt_gas=False, gradients were {division.steps} times too small")


PATCH = Patch(
    id="engine-accumulation-scale",
    fault="engine.backward divides gradients by the accumulation steps twice or never, depending on the model's output",
    affected=">=0.18.3,<0.19.6",
    silent=True,
    configs=({"accumulation": (True,)},),
    only_if=(
        "the model returns a loss with its logits or a dataclass, part of the loss bypasses the engine's outputs, "
        "or on 0.18.3 the script passes scale_wrt_gas=False, as Hugging Face's Trainer does"
    ),
    probe=_probe,
    listeners=(events.weigh.calls(_divide_once),),
    shares=(OUTPUT_HOOKS,),
)
_IGNORES_OPTION = Field(PATCH.id, lambda engine: not seams.DIVIDE_AT_OUTPUT.used("_scale_wrt_gas"))
