"""One backward pass through two ZeRO engines, whose buckets both fill in mid-pass."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from jobs.strategies import release_is
from support import require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import WIDTH, Net, sgd, start_engine, zero
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

CONFIGS = {
    "zero1_overlap": zero(1, overlap_comm=True, reduce_bucket_size=10),
    "zero2": zero(2, reduce_bucket_size=10),
    "zero2_one_bucket": zero(2, reduce_bucket_size=5000),
    "zero2_overlap": zero(2, overlap_comm=True, reduce_bucket_size=50),
}


class Half(Net):
    def forward(self, x, route):
        return self.logits(x, route)


def routes_by_rank(rank, step, call):
    chance = random.Random(str((rank, step, call)))
    return "".join(chance.sample("abc", chance.randint(1, 3)))


def every_branch(rank, step, call):
    return "abc"


def loss_through(halves, calls, routes, rank, step):
    hidden = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))
    for call, number in enumerate(calls):
        hidden = halves[number](hidden, routes(rank, step, call))
    return hidden.square().mean()


def compared(config, calls, routes, plugin=PATCHED):
    def work(device):
        torch.manual_seed(0)
        plain = torch.nn.ModuleList([Half("abc"), Half("abc")])
        trained, optimizer = copy.deepcopy(plain), sgd(plain.parameters())
        engines = [start_engine(half, config) for half in trained]
        for step in range(4):
            loss_through(engines, calls, routes, dist.get_rank(), step).backward()
            for engine in engines:
                engine.step()
            optimizer.zero_grad()
            (sum(loss_through(plain, calls, routes, rank, step) for rank in range(2)) / 2).backward()
            optimizer.step()
        pairs = zip(trained.named_parameters(), plain.parameters())
        return compare([(name, got.detach(), wanted.detach()) for (name, got), wanted in pairs])

    require(DEEPSPEED)
    return max(on_ranks(DEEPSPEED, work, 2, plugin))


@pytest.mark.parametrize("calls", [(0, 1), (0, 1, 0)], ids=["in_a_row", "interleaved"])
@pytest.mark.parametrize("config", CONFIGS)
def test_ranks_may_take_different_routes_through_both(config, calls):
    assert compared(CONFIGS[config], calls, routes_by_rank).error < 1e-4


def test_ranks_that_agree_keep_every_bit():
    if not release_is(">=0.18.3"):
        pytest.skip("stock crashes")
    stock, patched = (compared(CONFIGS["zero2"], (0, 1), every_branch, plugin) for plugin in (STOCK, PATCHED))
    assert stock.error < 1e-4 and patched.digest == stock.digest
