"""What the tests of zero-stage3-diverging-ranks share."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed import diverging_ranks
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import WIDTH, Net, sgd, start_engine, weights_of, zero
from ds_gradfix.verify.trial import on_ranks

SHARDED = zero(3, **diverging_ranks.SHARDED)


@pytest.fixture
def enabled(monkeypatch):
    """For the ranks, which choose their patches after the fork."""
    require(DEEPSPEED)
    monkeypatch.setenv("DS_GRADFIX_ENABLE", diverging_ranks.PATCH_ID)


def on_two_ranks(work, **options):
    return on_ranks(DEEPSPEED, lambda device: work(), 2, **options)


class Pair:
    """An engine, and plain PyTorch with the data of all ranks."""

    def __init__(self, config=SHARDED, model=Net):
        torch.manual_seed(0)
        network = model()
        self.plain = copy.deepcopy(network)
        self.engine = start_engine(network, config)

    def loss(self, model, rank, route):
        return model(*torch.randn(2, 3, WIDTH, generator=torch.Generator().manual_seed(rank)), route)

    def backward(self, *routes_by_rank):
        for route in routes_by_rank[dist.get_rank()]:
            self.engine.backward(self.loss(self.engine, dist.get_rank(), route))
        for rank, routes in enumerate(routes_by_rank):
            for route in routes:
                (self.loss(self.plain, rank, route) / len(routes_by_rank)).backward()

    def step(self):
        self.engine.step()
        sgd(self.plain.parameters()).step()
        self.plain.zero_grad()
        torch.testing.assert_close(weights_of(self.engine), list(self.plain.parameters()))
