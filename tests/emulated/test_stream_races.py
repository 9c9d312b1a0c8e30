"""The patches for races between streams, on more jobs than their fixtures."""

import functools

import pytest
from jobs.strategies import release_is
from torch import nn

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import WIDTH, Net, train, zero
from ds_gradfix.verify.fixtures.deepspeed.streams import PINNED, TwoStreams, overlapping
from ds_gradfix.verify.trial import PATCHED
from emulated.ranks import preload
from emulated.watch import watched


class TwoDtypes(Net):
    """Under autocast, the norms' gradients go into one bucket and the linear layers' into another."""

    def __init__(self):
        super().__init__()
        for name, branch in self.branches.items():
            self.branches[name] = nn.Sequential(branch, nn.LayerNorm(WIDTH))


AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
JOBS = {
    "zero1": ("", overlapping(1, bucket=45), TwoStreams),
    "pinned offload": ("", overlapping(2, bucket=45, **PINNED), TwoStreams),
    "two dtypes": (">=0.17.2", {**overlapping(2), **AUTOCAST}, TwoDtypes),
}


@pytest.mark.parametrize("name", JOBS)
def test_an_overlapping_deepspeed_job_has_no_race(name):
    releases, config, model = JOBS[name]
    preload(DEEPSPEED)
    if not release_is(releases):
        pytest.skip(f"needs deepspeed {releases}")

    def run(overlap):
        chosen = {**config, "zero_optimization": {**config["zero_optimization"], "overlap_comm": overlap}}
        work = functools.partial(train, config=chosen, model=model, micro_batches=2, steps=1)
        return watched(DEEPSPEED, lambda device: compare(work(device)), 2, PATCHED)

    overlapped = run(True)
    assert overlapped.results, overlapped.output
    assert not overlapped.races
    assert overlapped.results == run(False).results


@pytest.mark.parametrize("stage", [2, 3])
def test_a_second_stream_has_no_race_without_overlap_comm(stage):
    preload(DEEPSPEED)
    config = zero(stage, overlap_comm=False, reduce_bucket_size=24)
    work = functools.partial(train, config=config, model=TwoStreams, micro_batches=2, steps=1)
    run = watched(DEEPSPEED, lambda device: compare(work(device)), 2, PATCHED)
    assert run.results and max(run.results).error < 1e-4, run.output
    assert not run.races
