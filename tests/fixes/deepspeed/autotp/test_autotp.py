"""Replicated weights inside AutoTP's sharded blocks."""

import functools

import pytest
import torch.distributed as dist
from support import assert_right, require
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.autotp import FIXTURES, HEAD, WIDTH, Block, train
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import zero
from ds_gradfix.verify.trial import STOCK, run_fixture


@pytest.fixture(autouse=True)
def _autotp():
    require(DEEPSPEED)
    if obstacle := FIXTURES[0].obstacle(DEEPSPEED):
        pytest.skip(obstacle)


def variation(**options):
    return FIXTURES[0]._replace(run=functools.partial(train, **options))


class Recomputed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)


class NothingInside(Block):
    def __init__(self):
        super().__init__()
        self.per_head = nn.Identity()


class SharedKey(Block):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(WIDTH, HEAD)

    def forward(self, x):
        x = self.before(x)
        return self.row((self.column(x).unflatten(-1, (-1, HEAD)) * self.key(x)[:, None]).flatten(-2))


def thaw_in_second_step(step, model):
    for block in model:
        block.per_head.requires_grad_(step > 0)


def sum_by_hand(step, model):
    def summed(gradient):
        dist.all_reduce(total := gradient.clone())
        return total

    if step == 0 and not isinstance(model[0].row, nn.Linear):
        for param in (param for block in model for param in block.per_head.parameters()):
            param.register_hook(summed)


@pytest.mark.parametrize(
    "options",
    [{"config": zero(2), "block": Recomputed}, {"before_step": thaw_in_second_step}, {"block": SharedKey}],
    ids=["recomputed_zero2", "thawed", "projected_key"],
)
def test_gradients(options):
    assert_right(DEEPSPEED, variation(**options))


@pytest.mark.parametrize("options", [{"block": NothingInside}, {"before_step": sum_by_hand}], ids=["plain", "by_hand"])
def test_a_job_that_was_right_keeps_its_bits(options):
    patched = assert_right(DEEPSPEED, variation(**options))
    assert patched.digests == run_fixture(DEEPSPEED, variation(**options), STOCK).digests
