"""Ranks that serve one another, on the emulated device: its streams, and a backward pass on another thread."""

import functools

import pytest
from stand_ins.emulated_cuda import take_findings
from zero_support import FOUR_BRANCHES, any_route

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.deepspeed import data_parallel
from ds_gradfix.verify.fixtures.deepspeed.diverging_ranks import FIXTURES, PATCH_ID
from emulated.ranks import on_emulated_ranks

PREFETCH = {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 50, "reduce_bucket_size": 50}


def parting_late(batch):
    return any_route(batch) if batch.step > 1 else "abc"


@pytest.mark.parametrize(
    "offload", [{}, {"offload": True, "offload_param": {"device": "cpu"}}], ids=["plain", "offload"]
)
def test_serving_races_with_no_stream(offload, monkeypatch):
    def work(device):
        config = data_parallel.zero(3, overlap_comm=True, **PREFETCH, **offload)
        rows = data_parallel.train(device, config, model=FOUR_BRANCHES, route=parting_late, micro_batches=2, steps=4)
        return compare(rows).error, list(take_findings().races)

    monkeypatch.setenv("DS_GRADFIX_ENABLE", PATCH_ID)
    for error, races in on_emulated_ranks(DEEPSPEED, work, 2):
        assert error < 1e-4
        assert not races


def test_ranks_that_agree_never_wait_for_the_device(monkeypatch):
    def work(device):
        data_parallel.train(device, data_parallel.zero(3, **PREFETCH), micro_batches=2)
        waits = [place for place in take_findings().host_waits if not place.startswith("barrier")]  # DeepSpeed's own
        return [place for place in waits if "diverging_ranks/" in place or "peers/" in place]

    monkeypatch.setenv("DS_GRADFIX_ENABLE", PATCH_ID)
    assert on_emulated_ranks(DEEPSPEED, work, 2) == [[], []]


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.name)
def test_a_fixture_is_right_and_the_check_agrees(fixture, monkeypatch):
    def start_checked(start, *args):
        engine = start(*args)
        checks.append(ds_gradfix.check(engine))
        return engine

    def work(device):
        return compare(fixture.run(device)).error <= fixture.tolerance, checks[0].verdict

    checks = []
    monkeypatch.setattr(data_parallel, "start_engine", functools.partial(start_checked, data_parallel.start_engine))
    assert on_emulated_ranks(DEEPSPEED, work, fixture.ranks) == [(True, "match")] * fixture.ranks
