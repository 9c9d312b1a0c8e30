"""What the patches of multi-token prediction's loss have in common."""

from __future__ import annotations

from ....registry import NotNeeded, Seam, Target
from .. import seams
from ..features import expect_module

SHARED_LOSS = Target("megatron.core.transformer.multi_token_prediction:process_mtp_loss")


def place_of_the_loss() -> Seam:
    return seams.MULTI_TOKEN_BLOCK if "num_tokens" in seams.MULTI_TOKEN_BLOCK.words() else seams.POSTPROCESS


def expect_loss_without(*signs_of_a_fix: str) -> None:
    expect_module("transformer.multi_token_prediction")
    place: Target = SHARED_LOSS if SHARED_LOSS.exists() else place_of_the_loss()
    if found := sorted(place.words().intersection(signs_of_a_fix)):
        raise NotNeeded(f"{place.name} uses {found[0]}")
    place_of_the_loss().expect(takes=["labels", "loss_mask"], uses=["roll_tensor", "num_tokens"])
    seams.ROLL.expect(starts_with=["tensor"], uses=["sum"])
