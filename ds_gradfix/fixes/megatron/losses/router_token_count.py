"""With a per-token loss, weigh the routers' losses by their tokens, since all gradients are divided by the total."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Sequence

from ....errors import GradfixError
from ....peers.job import current_job
from ....registry import Field, Handler, NotNeeded, Original, Patch, Seam
from ....views.megatron import ModelConfig
from .. import seams
from .forward import changing_the_loss
from .router_losses import ATTACH_Z_LOSS, expect_router, trains_router_loss


@dataclasses.dataclass
class _Step:
    """The sizes of the schedule's latest forward step. Like Megatron's own scale, they are read in backward."""

    micro_batches: int = 0  # by which the schedule divides; 0 if the losses are to be left alone
    shares: int = 1  # the ranks among which a micro-batch's tokens are divided


def _probe() -> None:
    expect_router()
    if "calculate_per_token_loss" in ATTACH_Z_LOSS.words():
        raise NotNeeded("the routers weigh their losses by their tokens")
    if seams.FORWARD_STEP.operands().count("calculate_per_token_loss") != 1:  # once, for the main loss
        raise NotNeeded("the schedule does not divide the routers' losses alone by the number of micro-batches")
    seams.FORWARD_STEP.expect(starts_with=["forward_step_func"], takes=["num_microbatches"])
    seams.Z_LOSS_OF.expect(starts_with=["logits"])
    seams.BALANCE_LOSS_OF.expect(starts_with=["probs"], takes=["sequence_partition_group"])


def _note_step(original: Original, *args: Any, **kwargs: Any) -> Any:
    arguments, step = seams.FORWARD_STEP.by_name(args, kwargs), _STEP.of(current_job())
    config: ModelConfig = arguments["config"]
    step.micro_batches = 0
    if not (config.calculate_per_token_loss and trains_router_loss(config)):
        return original(*args, **kwargs)
    step.micro_batches = arguments["num_microbatches"]
    step.shares = config.tensor_model_parallel_size * config.context_parallel_size
    expect_count = functools.partial(_expect_token_count, config)
    return changing_the_loss(seams.FORWARD_STEP, expect_count, original)(*args, **kwargs)


def _expect_token_count(config: ModelConfig, results: Sequence[Any]) -> Any:
    """Without a count nothing is divided by tokens, and the schedule's scale is right."""
    if len(results) == 2:
        if config.pipeline_model_parallel_size > 1:  # the earlier stages cannot see that the count is missing
            raise GradfixError(
                "calculate_per_token_loss is on, but the loss function returns no token count. "
                "Return (loss, num_tokens, report), or turn calculate_per_token_loss off."
            )
        _STEP.of(current_job()).micro_batches = 0
    return results


def _weigh_by_tokens(seam: Seam, original: Original, *args: Any, **kwargs: Any) -> Any:
    loss, step = original(*args, **kwargs), _STEP.of(current_job())
    if not (step.micro_batches and loss.requires_grad):
        return loss
    arguments = seam.by_name(args, kwargs)
    if seam is seams.Z_LOSS_OF:
        tokens = len(arguments["logits"]) * step.shares
    else:
        group = arguments.get("sequence_partition_group")
        tokens = len(arguments["probs"]) * (1 if group is None else group.size())

    def weighed(gradient: Any) -> Any:
        if not step.micro_batches:
            return gradient
        PATCH.changed_results(on_every_rank=False)
        return gradient * (tokens * step.micro_batches)

    loss.register_hook(weighed)
    return loss


_LOSSES = (seams.Z_LOSS_OF, seams.BALANCE_LOSS_OF, seams.SEQUENCE_LOSS_OF)
PATCH = Patch(
    id="megatron-router-token-count",
    fault="with a per-token loss, the routers' losses are divided by the number of tokens in a step",
    affected="<0.12.0",
    silent=True,
    changes_numbers="with a per-token loss, the routers' losses grow by the number of tokens in a rank's step",
    configs=({"per_token_loss": (True,), "router_loss": (True,)},),
    probe=_probe,
    handlers=(
        Handler(seams.FORWARD_STEP, _note_step),
        *(Handler(seam, functools.partial(_weigh_by_tokens, seam)) for seam in _LOSSES),
    ),
)
_STEP = Field(PATCH.id, lambda job: _Step())
