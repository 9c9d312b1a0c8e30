"""The lane fails a patch that adds a race, a device mix-up or a host wait for each micro-batch, and no other."""

import pytest
import torch

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import train, zero
from ds_gradfix.verify.trial import STOCK
from emulated.watch import harms, watched


def run_with(method="backward", addition=lambda weight: None):
    def work(device):
        from deepspeed import DeepSpeedEngine

        original = getattr(DeepSpeedEngine, method)

        def faulty(engine, *args, **kwargs):
            result = original(engine, *args, **kwargs)
            addition(engine.module.head.weight.detach())
            return result

        setattr(DeepSpeedEngine, method, faulty)
        return len(train(device, zero(1), micro_batches=2, steps=2))

    return watched(DEEPSPEED, work, 1, STOCK)


def read_on_another_stream(weight):
    with torch.cuda.stream(torch.cuda.Stream()):
        weight.sum()


@pytest.mark.parametrize(
    ("method", "addition", "harm"),
    [
        ("_take_model_step", read_on_another_stream, "race"),
        ("backward", lambda weight: weight + torch.ones(4), "a device mix-up"),
        ("backward", lambda weight: weight.sum().item(), "host waits for each micro-batch"),
        ("_take_model_step", lambda weight: weight.sum().item(), ""),
    ],
    ids=["race", "mix-up", "wait for each micro-batch", "wait for each step"],
)
def test_a_harm_planted_in_deepspeed(method, addition, harm):
    stock = run_with()
    assert stock.results, stock.output
    found = harms(stock, run_with(method, addition), stock_is_right=True)
    assert {line.partition(":")[0] for line in found} == ({harm} if harm else set())
