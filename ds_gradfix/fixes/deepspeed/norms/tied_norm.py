"""Count in the norm those parameters of a tied pipeline layer that are not tied."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.wrappers import wrapper_of
from ....views.wrappers.plain import loose_gradients
from . import seams

_INDEX_TIES = Target("deepspeed.runtime.pipe.module:PipelineModule._index_tied_modules")


def _probe() -> None:
    _INDEX_TIES.expect(uses=["ds_pipe_replicated", "tied_weight_attrs"])
    if "parameters" not in _INDEX_TIES.words():
        raise NotNeeded("only the tied attributes of a layer are marked as copies")


def _taken_for_copies(engine: Any) -> list[Any]:
    ties = engine.module.tied_comms.values()
    tied = {id(attrgetter(name)(tie["module"])) for tie in ties for name in tie["weight_attr"]}
    parameters = (parameter for tie in ties for parameter in tie["module"].parameters())
    return [each for each in parameters if getattr(each, "ds_pipe_replicated", False) and id(each) not in tied]


def _mark(parameters: list[Any], as_copies: bool = True) -> None:
    for parameter in parameters:
        parameter.ds_pipe_replicated = as_copies


def _step(original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
    untied = _UNTIED.of(engine)
    _mark(untied, as_copies=False)
    trained = [parameter for parameter in untied if parameter.requires_grad and engine.gradient_clipping() > 0]
    # A stage that uses only the layer's tied weight adds nothing to the norm, counted or not.
    are_used = [] if not trained or _HAS_CLIPPED.of(engine) else [each.any() for each in _gradients(engine, trained)]
    result = original(engine, *args, **kwargs)
    if trained:
        _report(engine, are_used)
    return result


def _gradients(engine: Any, parameters: list[Any]) -> list[Any]:
    loose = [gradient for parameter in parameters for gradient in loose_gradients(parameter)]
    return [each for each in (*loose, *wrapper_of(engine.optimizer).sums(set(parameters))) if not each.is_sparse]


def _report(engine: Any, are_used: list[Any]) -> None:
    """fp32 without ZeRO keeps no norm. There pipeline-clip-norm says when clipping takes hold."""
    norm = engine.get_global_grad_norm() if are_used else None
    if norm is not None and norm > engine.gradient_clipping() and any(are_used):
        _HAS_CLIPPED.set(engine, True)
        PATCH.changed_results(on_every_rank=False)
    else:
        PATCH.acted()


PATCH = Patch(
    id="pipeline-tied-norm",
    fault="a tied pipeline layer's untied parameters, such as a bias, count in the norm on its first stage only",
    silent=True,
    changes_numbers="the clipping norm holds a tied layer's untied parameters on each of its stages",
    configs=({"zero_stage": (0, 1), "clipping": (True,)},),
    only_if="a TiedLayerSpec on several stages has a trainable parameter that is not in its tied_weight_attr",
    probe=_probe,
    handlers=(Handler(seams.PIPELINE_STEP, _step, concerns=lambda engine: bool(engine.module.tied_comms)),),
)
_UNTIED = Field(PATCH.id, _taken_for_copies, _mark)
_HAS_CLIPPED = Field(PATCH.id, lambda engine: False)
