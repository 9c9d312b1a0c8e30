"""A `loss.backward()` through `engine.module` is ordinary PyTorch, until a step shows that it trains the engine."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from jobs.strategies import release_is
from support import require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import Net, start_engine, zero
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import on_ranks

MICRO_BATCHES = 4


@pytest.fixture(autouse=True)
def _deepspeed():
    require(DEEPSPEED)
    if not release_is(">=0.18.3"):
        pytest.skip("earlier engines take no notice of loss.backward()")


def loss_of(model, seed):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))
    return model(x, x, "ab")


def trained_engine(stage):
    engine = start_engine(Net(), {**zero(stage), "gradient_accumulation_steps": MICRO_BATCHES})
    train(engine)
    return engine


def train(engine):
    for number in range(MICRO_BATCHES):
        engine.backward(loss_of(engine, number))
        engine.step()


def fisher_information(model):
    total = 0
    for sample in range(3):
        model.zero_grad()
        loss_of(model, sample).backward()
        total += model.head.weight.grad.square()
    model.zero_grad()
    return total


@pytest.mark.parametrize("stage", [1, 2])
def test_one_rank_takes_undivided_gradients_and_training_goes_on_unchanged(stage):
    def work(takes_them, device):
        engine = trained_engine(stage)
        if takes_them and dist.get_rank() == 0:
            plain = Net()
            plain.load_state_dict(copy.deepcopy(engine.module.state_dict()))
            assert torch.equal(fisher_information(engine.module), fisher_information(plain))
        train(engine)
        return [weight.tolist() for weight in engine.parameters()]

    with_them, without = (on_ranks(DEEPSPEED, functools.partial(work, each), 2) for each in (True, False))
    assert with_them == without


def test_a_step_refuses_gradients_that_only_some_ranks_may_have():
    def work(device):
        engine = start_engine(Net(), zero(1))
        engine.backward(loss_of(engine, 0))
        loss_of(engine.module, 1).backward()
        engine.step()

    with pytest.raises(RanksCrashed, match=r"went through engine\.module, past the engine, after the engine's own"):
        on_ranks(DEEPSPEED, work, 2)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_step_refuses_a_bare_pass_that_follows_a_cleared_one_of_the_engines(stage):
    def work(device):
        engine = start_engine(Net(), zero(stage))
        engine.backward(loss_of(engine, 0))
        engine.zero_grad()
        loss_of(engine.module, 1).backward()
        engine.step()

    with pytest.raises(RanksCrashed, match="cannot be told from those of a pass that the script had cleared"):
        on_ranks(DEEPSPEED, work, 1)
