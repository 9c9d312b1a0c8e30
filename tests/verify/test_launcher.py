"""The rank launcher reports what went wrong, and leaves no process behind."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import assert_ends, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import Fixture, fixtures_of
from ds_gradfix.verify.ranks import RanksCrashed, RanksHung, run_ranks
from ds_gradfix.verify.trial import run_fixture


@pytest.fixture(autouse=True)
def _no_process_is_left():
    yield
    assert not multiprocessing.active_children()


def test_results_come_in_the_order_of_ranks():
    def work():
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total)
        return dist.get_rank(), int(total)

    assert run_ranks(work, 3) == [(0, 3), (1, 3), (2, 3)]


def test_an_error_names_its_rank_and_keeps_the_traceback():
    with pytest.raises(RanksCrashed, match="rank 1: ZeroDivisionError") as failure:
        run_ranks(lambda: 1 / 0 if dist.get_rank() else dist.barrier(), 2)
    assert "Traceback" in failure.value.output


def test_a_rank_that_dies():
    with pytest.raises(RanksCrashed, match="rank 0 died with exit code 7"):
        run_ranks(lambda: os._exit(7), 1)


def test_ranks_that_wait_for_each_other_are_hung():
    with pytest.raises(RanksHung, match="rank 0, 1 had not finished"):
        run_ranks(lambda: dist.recv(torch.ones(1), 1 - dist.get_rank()), 2, idle_limit=0.5)


def test_a_rank_that_waits_for_a_busy_process_is_not_hung():
    compiler = [sys.executable, "-c", "import time\nwhile time.process_time() < 1.5: pass"]
    assert run_ranks(lambda: subprocess.call(compiler), 1, idle_limit=0.5) == [0]


def test_a_busy_rank_meets_the_time_limit():
    with pytest.raises(RanksHung):
        run_ranks(lambda: all(iter(lambda: True, False)), 1, limit=1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_their_parent(ending):
    script = """
import os, signal, time
from ds_gradfix.verify.ranks import run_ranks
signal.signal(signal.SIGINT, signal.default_int_handler)
report = os.dup(1)
run_ranks(lambda: (os.write(report, b"%d\\n" % os.getpid()), time.sleep(60)), 1, idle_limit=None)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        rank = int(parent.stdout.readline())
        parent.send_signal(ending)
    assert_ends(rank)


def test_fixtures_run_in_new_interpreters_too():
    require(DEEPSPEED)
    fixture = next(fixture for fixture in fixtures_of(DEEPSPEED) if fixture.name == "pipeline_rotary")
    assert run_fixture(DEEPSPEED, fixture, fresh=True).result == "ok"


def test_a_fixture_needs_one_gpu_whatever_its_ranks():
    fixture = Fixture("wide", "", list, ranks=4)
    assert [fixture.obstacle(DEEPSPEED, "cuda", gpus) for gpus in (0, 1)] == ["needs a GPU", ""]


@pytest.mark.parametrize(
    ("got", "error"),
    [(torch.ones(2), 0), (torch.ones(2) * 4, 3), (None, 1), (torch.ones(2) * torch.nan, torch.inf)],
)
def test_comparison(got, error):
    assert compare([("right", torch.ones(2), torch.ones(2)), ("weight", got, torch.ones(2))]).error == pytest.approx(
        error
    )
