"""Skip the backward pass of leading stages that have nothing to train.

A stage declares once, while shapes are traced, which of its outputs require a gradient. Its neighbour may skip sending
gradients only as long as that declaration stays true, so the sender checks it at every micro-batch.
"""

from __future__ import annotations

from typing import Any, Callable

from ...errors import BoundaryError
from ...registry import Field, Handler, Original, Patch
from ...views.neuron import PipelineModel, chunk, intercepted, is_last_stage, of_this_micro_batch, stage, stage_module
from . import seams


def _probe() -> None:
    seams.expect_a_pipeline()
    seams.CREATE_SCHEDULE.expect(uses=["train_scheduler"])
    seams.RECEIVE_INPUTS.expect(uses=["shape_traced"])
    seams.SEND_OUTPUTS.expect(uses=["shape_traced", "send_op"])
    seams.RECEIVE_GRADIENTS.expect(uses=["mb_to_outputs_for_grads", "recv_op"])
    seams.BACKWARD.expect(uses=["mb_to_outputs_for_grads"])
    seams.SEND_GRADIENTS.expect(uses=["mb_to_inputs_for_grads", "send_op"])


def _tied_weights(model: PipelineModel) -> dict[str, Any]:
    by_hand = vars(model).get("manually_shared_weights", {})
    weights = {name: getattr(layer, path) for name, (_, (layer, path)) in by_hand.items()}
    if model.shared_weights_name_to_pg:
        for module in vars(model).get("local_stage_modules") or [model.local_module]:
            weights.update(pair for pair in module.named_parameters() if pair[0] in model.shared_weights_name_to_pg)
    return weights


def _note_tied_weights(original: Original, model: PipelineModel) -> Any:
    """At partitioning, every rank still holds the whole model, so all see the same `requires_grad`."""
    _TRAINED_TIES.set(model, [name for name, weight in _tied_weights(model).items() if weight.requires_grad])
    return original(model)


def _receive_inputs(original: Original, model: PipelineModel) -> Any:
    if not model.shape_traced:
        _DECLARED.of(model)[chunk(model)] = []
    return original(model)


def _send_outputs(original: Original, model: PipelineModel) -> Any:
    declared = _DECLARED.of(model).get(chunk(model))
    if declared is None or (model.shape_traced and not model.training):
        return original(model)
    sent: list[bool] = []

    def send(send_op: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if model.shape_traced and declared[len(sent) : len(sent) + 1] != [tensor.requires_grad]:
            raise BoundaryError(
                f"output {len(sent)} of stage {stage(model)} has requires_grad={tensor.requires_grad}, unlike when "
                "the pipeline traced its shapes. After freezing or unfreezing layers, or if run_eval came first, set "
                "shape_traced = False on the NxDPPModel of every rank."
            )
        sent.append(tensor.requires_grad)
        return send_op(tensor, *args, **kwargs)

    with intercepted(model, "send_op", send):
        result = original(model)
    declared[:] = sent
    return result


def _skip(model: PipelineModel) -> None:
    if vars(model).get("should_graph_break"):  # XLA's graphs must still end where the schedule says
        model._mark_step()


def _run_unless_frozen(original: Original, model: PipelineModel) -> Any:
    if not _DECLARED.of(model) or is_last_stage(model) or of_this_micro_batch(model, model.mb_to_outputs_for_grads):
        return original(model)
    waiting = [name for name, weight in stage_module(model).named_parameters() if weight.requires_grad]
    if waiting or of_this_micro_batch(model, model.mb_to_inputs_for_grads):
        raise BoundaryError(
            f"no output of stage {stage(model)} requires a gradient, though {waiting[0] if waiting else 'an input'} "
            "does: the autograd graph was cut. Look for detach(), no_grad(), a bare collective, or a reentrant "
            "checkpoint whose inputs need no gradient."
        )
    # The other holders of a tied weight would wait for this stage in their all-reduce.
    tied = _tied_weights(model)
    if frozen := [name for name in _TRAINED_TIES.of(model) if not tied[name].requires_grad]:
        raise BoundaryError(
            f"{frozen[0]} is frozen on stage {stage(model)}, but is tied to another stage that may still train it. "
            "Freeze it, with ds_gradfix on, before the model is partitioned."
        )
    PATCH.acted()
    return _skip(model)


def _send_gradients_if_any(original: Original, model: PipelineModel) -> Any:
    if _DECLARED.of(model) and not of_this_micro_batch(model, model.mb_to_inputs_for_grads):
        return _skip(model)
    return original(model)


PATCH = Patch(
    id="neuron-frozen-stage",
    fault="a pipeline crashes when its first stage has nothing to train",
    requires=("neuron-recv-requires-grad", "neuron-single-output"),
    only_if="the model is a pipeline, and every parameter of its first stage is frozen",
    probe=_probe,
    handlers=(
        Handler(seams.CREATE_SCHEDULE, _note_tied_weights),
        Handler(seams.RECEIVE_INPUTS, _receive_inputs),
        Handler(seams.SEND_OUTPUTS, _send_outputs),
        Handler(seams.RECEIVE_GRADIENTS, _run_unless_frozen),
        Handler(seams.BACKWARD, _run_unless_frozen),
        Handler(seams.SEND_GRADIENTS, _send_gradients_if_any),
    ),
)
# Each output's `requires_grad`, by chunk. A model that was traced before the patch has none, and behaves as stock.
_DECLARED: Field[dict[int | None, list[bool]]] = Field(PATCH.id, lambda model: {})
# For a model that was partitioned before the patch, any tied weight may be trained elsewhere.
_TRAINED_TIES = Field(PATCH.id, lambda model: list(_tied_weights(model)))
