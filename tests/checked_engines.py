"""Small DeepSpeed jobs for the tests of the check."""

import pytest
import torch
import torch.distributed as dist
from check_support import require_check
from jobs.strategies import release_is

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import WIDTH, Net, sgd, start_engine
from ds_gradfix.verify.trial import PATCHED, on_ranks

FP16 = {"fp16": {"enabled": True, "loss_scale": 64}}
ACCUMULATION = 2


def run(work, ranks=2, plugin=PATCHED, needs=">=0.16.8"):
    """What `work` returns, which must be the same on all ranks."""
    require_check(DEEPSPEED)
    if not release_is(needs):
        pytest.skip(f"needs deepspeed {needs} on the CPU")
    first, *others = on_ranks(DEEPSPEED, lambda device: work(), ranks, plugin)
    assert others == [first] * len(others)
    return first


def engine_for(config=None, model=Net, optimizer=sgd):
    torch.manual_seed(0)
    return start_engine(model(), {"gradient_accumulation_steps": ACCUMULATION, **(config or {})}, optimizer)


def loss_of(engine, route="ab"):
    seed = torch.Generator().manual_seed(1000 * dist.get_rank() + engine.micro_steps)
    return engine(*torch.randn(2, 3, WIDTH, generator=seed).to(next(engine.parameters()).dtype), route)


def train(engine, steps=3, route="ab", before_step=lambda: None):
    for _ in range(steps * engine.gradient_accumulation_steps()):
        engine.backward(loss_of(engine, route))
        before_step()
        engine.step()


def two_groups(parameters):
    first, *others = parameters
    return torch.optim.AdamW([{"params": [first]}, {"params": others}], lr=0.1)
