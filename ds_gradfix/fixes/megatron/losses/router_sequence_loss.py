"""With a per-token loss, weigh the routers' sequence-level loss by the tokens of all sequences, and not of one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch, Unrecognised
from .. import seams
from .router_losses import expect_router

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    expect_router()
    if not seams.SEQUENCE_LOSS.exists() or "valid_token_count" not in seams.SEQUENCE_LOSS.words():
        raise NotNeeded("the sequence-level loss does not count tokens of its own")
    operands = seams.SEQUENCE_LOSS.operands()
    if "bsz" in operands[operands.index("attach_and_log_load_balancing_loss") :] or "num_valid_tokens" in operands:
        raise NotNeeded("the sequence-level loss counts the tokens of all sequences")
    seams.SEQUENCE_LOSS.expect(starts_with=["self", "probs", "scores_for_aux_loss"], takes=["bsz"])
    if operands.count("bsz") != 2:  # once for the routing map, and once for the mean over the sequences
        raise Unrecognised("_apply_seq_aux_loss uses the number of sequences in another way")


def _weigh_by_sequences(original: Original, router: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = seams.SEQUENCE_LOSS.by_name((router, *args), kwargs)
    scores: torch.Tensor = arguments["scores_for_aux_loss"]
    sequences = arguments["bsz"]
    is_trained = scores.requires_grad and router.get_aux_loss_coeff("seq_aux_loss")
    if not (router.calculate_per_token_loss and sequences > 1 and is_trained):
        return original(router, *args, **kwargs)
    # The hook sits on a new view of the scores, so that the other losses and the logged value stay as they are.
    arguments["scores_for_aux_loss"] = scores.view_as(scores)
    arguments["scores_for_aux_loss"].register_hook(lambda gradient: gradient * sequences)
    PATCH.changed_results(f"the routers' sequence-level loss was {sequences} times too small", on_every_rank=False)
    return original(arguments.pop("self"), **arguments)


PATCH = Patch(
    id="megatron-router-sequence-loss",
    fault="with a per-token loss, the routers' sequence-level loss is too small by the micro-batch size",
    affected=">=0.16,<0.19.0",
    silent=True,
    configs=({"per_token_loss": (True,), "sequence_router_loss": (True,), "several_sequences": (True,)},),
    probe=_probe,
    handlers=(Handler(seams.SEQUENCE_LOSS, _weigh_by_sequences),),
)
