"""Each speed patch does less work for the same bits, and steps aside for code that it does not know."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from support import forked, require, state_of

import ds_gradfix
from benchmarks.host_meter import calls, torch_work
from ds_gradfix import State
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import fixtures_of
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, WIDTH, Net, start_engine, weights_of, zero
from ds_gradfix.verify.fixtures.deepspeed.pipeline_models import FP16
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin, on_ranks

SAVES = {
    "speed-rank-slices": (torch_work, "operators"),
    "speed-hook-count": (calls, "calls"),
    "speed-overflow-check": (torch_work, "operators"),
    "speed-offload-waits": (torch_work, "waits"),
}
FIXTURES = {fixture.name: fixture for fixture in fixtures_of(DEEPSPEED) if fixture.speeds}


@pytest.fixture(autouse=True)
def deepspeed():
    require(DEEPSPEED)


@pytest.mark.parametrize("name", FIXTURES)
def test_the_same_bits_for_less(name):
    fixture, (meter, figure) = FIXTURES[name], SAVES[FIXTURES[name].speeds]
    if state_of(fixture.speeds).state is State.NOT_NEEDED:
        pytest.skip("this release has nothing to save")

    def work(device):
        rows = []
        return meter(lambda: rows.extend(fixture.run(device)))[figure], compare(rows).digest

    plugins = PATCHED, Plugin(disable=(fixture.speeds,))
    (costs, bits), (costs_without, bits_without) = (zip(*on_ranks(DEEPSPEED, work, fixture.ranks, p)) for p in plugins)
    assert bits == bits_without
    assert sum(costs) < sum(costs_without)


@pytest.mark.parametrize("sizes", [[6], [7], [1], [6, 3], [1, 10, 2, 4], [5, 0]], ids=str)
def test_tensors_that_the_ranks_do_not_divide_are_scattered_as_on_stock(sizes):
    def work(device):
        from deepspeed.runtime.zero import stage3

        torch.manual_seed(dist.get_rank())
        return [part.tolist() for part in stage3.reduce_scatter_coalesced([torch.randn(size) for size in sizes])]

    assert on_ranks(DEEPSPEED, work, 3) == on_ranks(DEEPSPEED, work, 3, STOCK)


def test_gathered_weights_are_whole_and_hold_no_padding():
    def work(device):
        import deepspeed

        torch.manual_seed(0)
        values = [torch.randn(shape) for shape in ((1,), (2, 3), (7,), (2, 2), (5, 2))]
        weights = torch.nn.ParameterList(each.clone() for each in values)
        deepspeed.zero.Init(weights, dtype=torch.float32)
        weights[0].all_gather_coalesced(list(weights)).wait()
        pairs = zip(weights, values)
        return [(torch.equal(got, wanted), got.untyped_storage().nbytes() - wanted.nbytes) for got, wanted in pairs]

    assert on_ranks(DEEPSPEED, work, 3) == [[(True, 0)] * 5] * 3


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("config", [BF16, {**FP16, **zero(1)}, {**FP16, **zero(2, offload=True)}], ids=str)
def test_one_bad_element_on_one_rank_skips_that_step_alone(config, bad):
    def work(device):
        torch.manual_seed(0)
        engine, moved = start_engine(Net(), config), []
        x = torch.ones(3, WIDTH, dtype=engine.module.stem.weight.dtype)
        for spoiled in (*engine.module.parameters(), None):
            spoils = spoiled is not None and dist.get_rank() == 1
            hook = spoils and spoiled.register_hook(lambda grad: grad.index_fill(0, torch.tensor([1]), bad))
            before = weights_of(engine)
            engine.backward(engine(x, x, "ab"))
            engine.step()
            moved.append(not all(map(torch.equal, before, weights_of(engine))))
            if hook:
                hook.remove()
        return moved

    assert on_ranks(DEEPSPEED, work, 2) == [[False] * 8 + [True]] * 2


def scatter_with(change, device):
    from deepspeed.runtime.comm import coalesced_collectives

    seen = []
    coalesced_collectives.reduce_scatter_coalesced = change(coalesced_collectives.reduce_scatter_coalesced, seen)
    ds_gradfix.apply(strict=True)
    coalesced_collectives.reduce_scatter_coalesced([torch.ones(2)])
    return seen, state_of("speed-rank-slices").state


def test_another_packages_wrapper_still_runs():
    def wrap(function, seen):
        return functools.wraps(function)(lambda *args: (seen.append("called"), function(*args))[1])

    assert on_ranks(DEEPSPEED, functools.partial(scatter_with, wrap), 1, STOCK)[0][0] == ["called"]


def test_a_fork_that_does_more_is_left_alone_even_when_strict():
    def fork(function, seen):
        def reduce_scatter_coalesced(tensors, group=None):
            seen.append("called")
            return tensors[0].div_(1).clamp_(max=1), "_torch_reduce_scatter_fn"

        return forked(reduce_scatter_coalesced, "deepspeed")

    work = functools.partial(scatter_with, fork)
    assert on_ranks(DEEPSPEED, work, 1, STOCK) == [(["called"], State.UNRECOGNISED)]
