"""Scale the loss of sparse attention's indexer as the main loss is scaled."""

from __future__ import annotations

from typing import Any

from ....peers.job import current_job
from ....registry import Field, Handler, NotNeeded, Original, Patch
from ....views.megatron import ModelConfig, as_list
from .. import seams
from ..features import expect_module


def _probe() -> None:
    expect_module("transformer.experimental_attention_variant.dsa")
    if any("DSAIndexer" in word or "attention_variant" in word for word in seams.FINISH_FORWARD.words()):
        raise NotNeeded("the schedule sets the scale of the indexer's loss")
    seams.FINISH_FORWARD.expect(takes=["config", "num_microbatches", "output_tensor"])
    seams.INDEXER_BACKWARD.expect(starts_with=["ctx", "grad_output"], uses=["main_loss_backward_scale"])


def _set_scale(original: Original, *args: Any, **kwargs: Any) -> Any:
    import torch

    result, arguments = original(*args, **kwargs), seams.FINISH_FORWARD.by_name(args, kwargs)
    config: ModelConfig = arguments["config"]
    is_sparse = getattr(config, "experimental_attention_variant", None) == "dsa"
    if not (is_sparse and getattr(config, "dsa_indexer_loss_coeff", None) and torch.is_grad_enabled()):
        return result
    scale = torch.ones(1, device=as_list(arguments["output_tensor"])[0].device)
    if config.grad_scale_func is not None:
        scale = config.grad_scale_func(scale)
    per_token = _PER_TOKEN.set(current_job(), config.calculate_per_token_loss)
    shares = 1 if per_token else arguments["num_microbatches"]
    seams.INDEXER_BACKWARD.owner().set_loss_scale((scale / shares).reshape(()))
    if per_token or shares > 1 or getattr(config, "fp16", False):
        PATCH.changed_results(on_every_rank=False)
    return result


def _weigh_by_tokens(original: Original, ctx: Any, grad_output: Any) -> Any:
    """The loss is a mean over the tokens of the attention's output, whose shape is (length, batch, width)."""
    passed_on, of_loss = original(ctx, grad_output)
    return passed_on, of_loss * grad_output.shape[:-1].numel() if _PER_TOKEN.of(current_job()) else of_loss


PATCH = Patch(
    id="megatron-indexer-loss-scale",
    fault="the loss of sparse attention's indexer is summed over micro-batches, and misses the loss scale",
    affected=">=0.16,<0.19.0",
    silent=True,
    changes_numbers="the indexer's loss is now averaged and scaled as the main loss is",
    configs=({"sparse_attention": (True,)},),
    only_if="dsa_indexer_loss_coeff is set",
    probe=_probe,
    handlers=(Handler(seams.FINISH_FORWARD, _set_scale), Handler(seams.INDEXER_BACKWARD, _weigh_by_tokens)),
)
_PER_TOKEN = Field(PATCH.id, lambda job: False)
