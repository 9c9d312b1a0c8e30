"""The tiled loss, and the losses of a sequence's ranks under ZeRO-3."""

from functools import partial

import pytest
import torch
from scripted import assert_matches
from support import assert_proves, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed import sequence_sums
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import HALF_TOLERANCE, zero
from ds_gradfix.verify.fixtures.deepspeed.recomputing import tiled_loss

HAS_TILED_LOSS = ">=0.17.4"


@pytest.mark.parametrize(
    "config", [{}, zero(2), zero(3, stage3_param_persistence_threshold=0)], ids=["plain", "2", "3"]
)
def test_the_tiled_loss_with_accumulation_and_weights(config):
    assert_matches(partial(tiled_loss, factors=(1, 3, 0.5, 2)), config, runs_on=HAS_TILED_LOSS)


def test_the_tiled_loss_with_a_loss_scale():
    config = {**zero(2), "fp16": {"enabled": True, "loss_scale": 64}}
    assert_matches(partial(tiled_loss, accumulation=1), config, tolerance=HALF_TOLERANCE, runs_on=HAS_TILED_LOSS)


def test_a_factor_that_comes_late_is_named():
    script = partial(tiled_loss, accumulation=1, factors=(1, 2))
    assert_matches(script, zero(1), 1, runs_on=HAS_TILED_LOSS, refusal="counts 2 times in this pass")


def test_a_loss_that_is_gathered_over_the_sequence_keeps_its_bits():
    def gathered(loss):
        from torch.distributed.nn.functional import all_gather

        return torch.stack(all_gather(loss)).sum()

    require(DEEPSPEED)
    assert_proves(
        DEEPSPEED, sequence_sums.FIXTURES[1]._replace(run=partial(sequence_sums.parts_of_one_sum, join=gathered))
    )
