"""Tiles of a sequence and Ulysses' heads, beside the untiled and unshared computation."""

import functools

import pytest
import torch
from support import assert_right, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import HALF_TOLERANCE
from ds_gradfix.verify.fixtures.deepspeed.sequence import HAS_TILES, tiled_gradients, tiled_mlp, ulysses_gradients
from ds_gradfix.verify.trial import STOCK, run_fixture


def fixture_of(run, ranks=1, **options):
    require(DEEPSPEED)
    return Fixture("variation", "", run, ranks, **{"runs_on": HAS_TILES, **options})


def test_tiled_compute_of_a_batch():
    def run(device):
        return [row for kind in ("joined", "sum") for batch in (1, 3) for row in tiled_gradients(device, kind, batch)]

    assert_right(DEEPSPEED, fixture_of(run))


def test_tiled_compute_under_autocast():
    run = functools.partial(tiled_gradients, kind="joined", autocast=True)
    assert_right(DEEPSPEED, fixture_of(run, tolerance=HALF_TOLERANCE))


def test_tiles_that_stock_recomputes_without_autocast_keep_their_bits():
    def run(device):
        torch.manual_seed(0)
        layer, hidden = torch.nn.Linear(4, 4), torch.randn(1, 6, 4, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            result = tiled_mlp(layer, hidden, 2)
        result.sum().backward()
        return [("weight", layer.weight.grad, torch.autograd.grad(layer(hidden).tanh().sum(), layer.weight)[0])]

    fixture = fixture_of(run, tolerance=HALF_TOLERANCE)
    assert assert_right(DEEPSPEED, fixture).digests == run_fixture(DEEPSPEED, fixture, STOCK).digests


@pytest.mark.parametrize(("heads", "key_heads"), [(9, 3), (6, 6)])
def test_heads_on_two_ranks(heads, key_heads):
    run = functools.partial(ulysses_gradients, heads=heads, key_heads=key_heads)
    assert_right(DEEPSPEED, fixture_of(run, 2, runs_on=">=0.15.4"))


def test_fewer_key_heads_than_ranks_are_refused():
    run = functools.partial(ulysses_gradients, heads=4, key_heads=1)
    fixture = fixture_of(run, 2, runs_on=">=0.15.4,<0.19.7", refusal="cannot share 1 key heads among 2 ranks")
    assert assert_right(DEEPSPEED, fixture).result == "refused"
