"""The patches for races between streams, on more jobs than their fixtures."""

import functools
import sys

import pytest
from jobs.strategies import release_is
from torch import nn

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.fixes.deepspeed import streams
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import WIDTH, Net, train, zero
from ds_gradfix.verify.fixtures.deepspeed.streams import PINNED, TwoStreams, overlapping
from ds_gradfix.verify.trial import PATCHED
from emulated.ranks import on_emulated_ranks, preload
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
def test_without_overlap_comm_deepspeed_never_enters_these_patches(stage):
    def work(device):
        entered = set()

        def note(frame, event, argument):
            if frame.f_globals.get("__name__", "").startswith(streams.__name__):
                entered.add(frame.f_code.co_name)

        def noting_on_autograds_thread(gradient):
            sys.setprofile(note)

        def model():
            net = Net()
            net.head.bias.register_hook(noting_on_autograds_thread)
            return net

        sys.setprofile(note)
        train(device, zero(stage, overlap_comm=False), model=model, micro_batches=1, steps=1)
        return entered

    (entered,) = on_emulated_ranks(DEEPSPEED, work, 1)
    assert entered <= {"overlaps", "stage3_overlaps"}  # which are asked once
