"""Routes, optimizers and assertions that the ZeRO tests share."""

import functools
import os
import random

import pytest
import torch
from support import assert_right, require

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import RATE, Net, train
from ds_gradfix.verify.fixtures.deepspeed.zero import job
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import STOCK, on_ranks, run_fixture

FOUR_BRANCHES = functools.partial(Net, "abcd")


def any_route(batch):
    """Any of the branches in any order, for each rank, step and micro-batch."""
    chance = random.Random(str(batch))
    return "".join(chance.sample("abcd", chance.randint(0, 4)))


def any_shared_route(batch):
    return any_route(batch._replace(rank=0))


def two_groups(parameters):
    parameters = list(parameters)
    return torch.optim.SGD([{"params": parameters[::2]}, {"params": parameters[1::2]}], lr=RATE)


def fixture_for(config, ranks, **options):
    require(DEEPSPEED)
    # Up to 0.15.2, ZeRO-3 raises an error when a module that it has prefetched does not run.
    needs = {"runs_on": ">=0.15.3"} if config["zero_optimization"]["stage"] == 3 else {}
    return job("variation", "", config, ranks, **{"model": FOUR_BRANCHES, **needs, **options})


def assert_matches(config, ranks=1, **options):
    return assert_right(DEEPSPEED, fixture_for(config, ranks, **options))


def assert_no_bit_changes(config, ranks, **options):
    patched = assert_matches(config, ranks, **options)
    assert patched.digests == run_fixture(DEEPSPEED, fixture_for(config, ranks, **options), STOCK).digests


def assert_refused(config, ranks, *words, **options):
    verdict = assert_matches(config, ranks, refusal=words[0], **options)
    assert verdict.result == "refused"
    assert all(word in verdict.detail for word in words), verdict.detail


def assert_names_a_rank_without(config, switch_off=ds_gradfix.revert, match="rank 1 did not confirm the ds_gradfix"):
    def work(device):
        os.environ["DS_GRADFIX_TIMEOUT"] = "0.5"
        if torch.distributed.get_rank() == 1:
            switch_off()
        train(device, config)

    if obstacle := fixture_for(config, 2).obstacle(DEEPSPEED):
        pytest.skip(obstacle)
    with pytest.raises(RanksCrashed, match=match):
        on_ranks(DEEPSPEED, work, 2)
