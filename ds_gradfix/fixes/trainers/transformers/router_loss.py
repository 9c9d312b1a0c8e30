"""Give the routers' loss of a model with experts the weight that it has in one process with the whole batch.

The model divides its token loss by the tokens of the whole step, so the Trainer multiplies by the ranks and does not
divide for accumulation. But the routers' loss, which the model has added, is a mean over one micro-batch.
"""

from __future__ import annotations

import functools
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, shape
from . import seams


def _probe() -> None:
    words = seams.COMPUTE_LOSS.words()
    if "average_tokens_across_devices" not in words or "aux_loss" in words:
        raise NotNeeded("the Trainer does not count the step's tokens, or knows of the routers' loss")
    seams.COMPUTE_LOSS.expect(starts_with=["self", "model", "inputs", "return_outputs", "num_items_in_batch"])


@functools.lru_cache(maxsize=None)
def _adds_a_plain_mean(model_class: Any) -> bool:
    """A model that reads the count of tokens may have weighed the routers' loss by it."""
    functions = (layer for layer in shape.layers(model_class.forward) if hasattr(layer, "__code__"))
    words = shape.words_of(each for each in functions if "aux_loss" in each.__code__.co_varnames)
    return "router_aux_loss_coef" in words and "num_items_in_batch" not in words


def _model_with_routers(trainer: Any) -> Any:
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()  # beneath PEFT
    return model if _adds_a_plain_mean(model.__class__) else None


def _uses_the_models_loss(trainer: Any) -> bool:
    has_own_loss = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    splits_sequences = getattr(trainer, "get_sp_size", int)() > 1
    is_counted = trainer.is_deepspeed_enabled and trainer.model_accepts_loss_kwargs
    return is_counted and not (has_own_loss or splits_sequences) and _model_with_routers(trainer) is not None


def _weigh_routers(
    original: Original,
    trainer: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    is_weighed_by_trainer = getattr(trainer, "loss_is_scaled_for_ga", None) is False
    if num_items_in_batch is None or not model.training or is_weighed_by_trainer:
        return original(trainer, model, inputs, return_outputs, num_items_in_batch)
    loss, outputs = original(trainer, model, inputs, True, num_items_in_batch)
    ranks = trainer.accelerator.num_processes // getattr(trainer, "get_tp_size", lambda: 1)()
    weight = ranks if trainer.args.average_tokens_across_devices else 1
    steps = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
    routers, coefficient = getattr(outputs, "aux_loss", None), _coefficient(_model_with_routers(trainer))
    if getattr(routers, "requires_grad", False) and coefficient and weight * steps > 1:
        PATCH.changed_results(f"the routers' loss was {weight * steps} times too large")
        loss = loss + coefficient * (1 / steps - weight) * routers
    return (loss, outputs) if return_outputs else loss


def _coefficient(model: Any) -> float:
    holders = model, model.config.get_text_config(), model.config
    return next((each.router_aux_loss_coef for each in holders if hasattr(each, "router_aux_loss_coef")), 0.0)


PATCH = Patch(
    id="transformers-router-loss",
    fault="the Trainer multiplies the routers' loss of a model with experts by the ranks and the accumulation steps",
    affected=">=4.46",
    silent=True,
    only_if="a Trainer trains a model with experts, and output_router_logits is on",
    probe=_probe,
    handlers=(Handler(seams.COMPUTE_LOSS, _weigh_routers, concerns=_uses_the_models_loss),),
)
