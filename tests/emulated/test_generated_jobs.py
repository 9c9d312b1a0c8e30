"""Drawn jobs on the emulated device. DS_GRADFIX_TEST_JOBS and DS_GRADFIX_TEST_SEED choose a longer run."""

import os
import random

import pytest
from jobs.script import Script
from jobs.strategies import job_from

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.trial import PATCHED, STOCK
from emulated.ranks import preload
from emulated.watch import harms, watched


def drawn_job(number):
    """Every other one overlaps its reductions. The emulator has no sparse tensors, and cannot be compiled."""
    chance = random.Random(f"{os.environ.get('DS_GRADFIX_TEST_SEED', '0')} {number}")
    job = job_from(iter(lambda: chance.randrange(256), None))._replace(compiled=False)
    job = job.with_model(oddity="") if job.model.oddity == "sparse" else job
    return job.with_config(overlap=True) if number % 2 else job


def is_right(run):
    return bool(run.results) and not any(wrong for wrong, _ in run.results)


@pytest.mark.parametrize("number", range(int(os.environ.get("DS_GRADFIX_TEST_JOBS", "24"))))
def test_a_drawn_deepspeed_job(number, tmp_path_factory):
    preload(DEEPSPEED)
    job = drawn_job(number)

    def run(plugin, observe=lambda engine: None):
        folder = str(tmp_path_factory.mktemp("job"))
        return watched(DEEPSPEED, lambda device: Script(job, folder, observe, device).run(), job.config.ranks, plugin)

    stock, patched = run(STOCK), run(PATCHED)
    # Until ZeRO-3 has recorded an order of modules, zero-stage3-lockstep compares each collective.
    may_wait_in = ("zero/_collectives.py",) if job.config.stage == 3 and job.model.route_varies else ()
    assert harms(stock, patched, is_right(stock), may_wait_in) == [], f"{job}\n{patched.output}"
    assert is_right(patched) or not is_right(stock), f"{job}\n{patched.results}\n{patched.output}"
    if is_right(patched):
        checked = run(PATCHED, lambda engine: ds_gradfix.check(engine, steps=100))
        assert harms(patched, checked, True) == [], f"under the check: {job}\n{checked.output}"
        assert checked.results == patched.results, f"under the check: {job}\n{checked.output}"
