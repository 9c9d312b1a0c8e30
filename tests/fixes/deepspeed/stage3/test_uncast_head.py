import torch
from support import assert_proves, require
from torch import nn

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, start_engine, weights_of
from ds_gradfix.verify.fixtures.deepspeed.stage3_modules import releasing
from ds_gradfix.verify.trial import on_ranks


class Adapted(nn.Module):
    """As PEFT's layers are: the adapter gets its input in its own dtype."""

    def __init__(self):
        import deepspeed

        super().__init__()
        torch.manual_seed(0)
        self.base, self.adapter = nn.Linear(4, 4).bfloat16(), nn.Linear(4, 4)
        deepspeed.zero.Init(self.base, dtype=torch.bfloat16)

    def forward(self, x):
        return self.base(x) + self.adapter(x.to(self.adapter.weight.dtype)).to(x.dtype)


def train(device):
    engine = start_engine(Adapted(), {**releasing(), **BF16})
    for _ in range(2):
        engine.backward(engine(torch.rand(3, 4).bfloat16()).square().mean())
        engine.step()
    return engine


def test_an_adapter_that_casts_for_itself_keeps_its_bits():
    def weights(device):
        return [("weights", weight, weight) for weight in weights_of(train(device))]

    require(DEEPSPEED)
    assert_proves(DEEPSPEED, Fixture("adapter", "", weights))


def test_no_hook_stays_on_such_an_adapter():
    def hooks(device):
        model = train(device).module
        return len(model.adapter._forward_pre_hooks), len(model.base._forward_pre_hooks)

    require(DEEPSPEED)
    ((adapter, base),) = on_ranks(DEEPSPEED, hooks, 1)
    assert adapter == base
