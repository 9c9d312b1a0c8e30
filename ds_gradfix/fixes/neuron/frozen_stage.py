"""Skip the backward pass of leading stages that have nothing to train.

A stage declares once, while shapes are traced, which of its outputs require a gradient. Its neighbour may skip sending
gradients only as long as that declaration stays true, so the sender checks it at every micro-batch.
"""

from __future__ import annotations

from typing import Any, Callable

from ...errors import BoundaryError
from ...registry import Edits, Patch
from ._pipeline import chunk, intercepted, is_last_stage, of_this_micro_batch, pipeline_module, stage, stage_module

Task = Callable[[Any], Any]
# Kept on the model. One that was traced before the patch has no declarations, and behaves as stock does.
_DECLARED, _TRAINED_TIES = "_gradfix_declared", "_gradfix_trained_ties"


def _tied_weights(model: Any) -> dict[str, Any]:
    by_hand = vars(model).get("manually_shared_weights", {})
    weights = {name: getattr(layer, path) for name, (_, (layer, path)) in by_hand.items()}
    if model.shared_weights_name_to_pg:
        for module in vars(model).get("local_stage_modules") or [model.local_module]:
            weights.update(pair for pair in module.named_parameters() if pair[0] in model.shared_weights_name_to_pg)
    return weights


def _note_tied_weights(original: Task, model: Any) -> Any:
    """At partitioning, every rank still holds the whole model, so they all see the same flag."""
    vars(model)[_TRAINED_TIES] = [name for name, weight in _tied_weights(model).items() if weight.requires_grad]
    return original(model)


def _receive_inputs(original: Task, model: Any) -> Any:
    if not model.shape_traced:
        vars(model).setdefault(_DECLARED, {})[chunk(model)] = []
    return original(model)


def _send_outputs(original: Task, model: Any) -> Any:
    declared = vars(model).get(_DECLARED, {}).get(chunk(model))
    if declared is None or (model.shape_traced and not model.training):
        return original(model)
    sent: list[bool] = []

    def send(send_op: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if model.shape_traced and declared[len(sent) : len(sent) + 1] != [tensor.requires_grad]:
            raise BoundaryError(
                f"output {len(sent)} of stage {stage(model)} has requires_grad={tensor.requires_grad}, unlike when "
                "the pipeline traced its shapes. After freezing or thawing layers, or if run_eval came first, set "
                "shape_traced = False on the NxDPPModel of every rank."
            )
        sent.append(tensor.requires_grad)
        return send_op(tensor, *args, **kwargs)

    with intercepted(model, "send_op", send):
        result = original(model)
    declared[:] = sent
    return result


def _skip(model: Any) -> None:
    if vars(model).get("should_graph_break"):  # XLA's graphs must still end where the schedule says
        model._mark_step()


def _run_unless_frozen(original: Task, model: Any) -> Any:
    if _DECLARED not in vars(model) or is_last_stage(model):
        return original(model)
    if of_this_micro_batch(model, model.mb_to_outputs_for_grads):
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
    if frozen := [name for name in vars(model).get(_TRAINED_TIES, tied) if not tied[name].requires_grad]:
        raise BoundaryError(
            f"{frozen[0]} is frozen on stage {stage(model)}, but is tied to another stage that may still train it. "
            "Freeze it, with ds_gradfix on, before the model is partitioned."
        )
    return _skip(model)


def _send_gradients_if_any(original: Task, model: Any) -> Any:
    if _DECLARED in vars(model) and not of_this_micro_batch(model, model.mb_to_inputs_for_grads):
        return _skip(model)
    return original(model)


def install(edits: Edits) -> None:
    from ...registry.shape import expect

    model_class = pipeline_module("model").NxDPPModel
    tasks = {
        "create_schedule": (_note_tied_weights, ["train_scheduler"]),
        "_fwd_preprocess_task": (_receive_inputs, ["shape_traced"]),
        "_fwd_postprocess_task": (_send_outputs, ["shape_traced", "send_op"]),
        "_bwd_preprocess_task": (_run_unless_frozen, ["mb_to_outputs_for_grads", "recv_op"]),
        "_bwd_step_task": (_run_unless_frozen, ["mb_to_outputs_for_grads"]),
        "_bwd_postprocess_task": (_send_gradients_if_any, ["mb_to_inputs_for_grads", "send_op"]),
    }
    for name, (_, uses) in tasks.items():
        expect(model_class, name, uses=uses)
    for name, (handler, _) in tasks.items():
        edits.wrap(model_class, name, handler)


PATCH = Patch(
    id="neuron-frozen-stage",
    fault="a pipeline crashes when its first stage has nothing to train",
    affected="",
    install=install,
    requires=("neuron-recv-requires-grad", "neuron-single-output"),
    only_if="the model is a pipeline, and every parameter of its first stage is frozen",
)
