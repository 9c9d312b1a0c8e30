"""On drawn jobs, the check agrees with single-process PyTorch.

Set DS_GRADFIX_TEST_CHECKS to a number of jobs, and DS_GRADFIX_TEST_SEED, for a long run. Each runs stock and patched.
"""

import collections
import os
import random
import tempfile

import pytest
from check_support import require_check
from jobs.job import Action, Config, Job
from jobs.outcome import outcome_of
from jobs.script import Script
from jobs.strategies import ENTROPY, job_from, release_is

import _ds_gradfix_boot
import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.ranks import RanksFailed
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin, on_ranks

pytestmark = pytest.mark.slow
HARMED = "only under the check"
BEYOND_GRADIENTS = ("zero-stage3-resume", "engine-muon-update")  # which weights are loaded, and the update's arithmetic
LONG_RUN = int(os.environ.get("DS_GRADFIX_TEST_CHECKS", "0"))


@pytest.fixture(autouse=True)
def _deepspeed():
    require_check(DEEPSPEED)


def checked(job, plugin):
    """How the job ended by the reference, the check's verdict, its report, and the ranks' digests."""

    def work(device):
        checks = []
        os.environ["DS_GRADFIX_CHECK"] = "steps=100" + ",deep" * plugin.on  # may stop a job, as the default check
        _ds_gradfix_boot.start()
        wrong, digest = Script(job, folder, lambda engine: checks.append(ds_gradfix.check(engine))).run()
        return wrong, [check.verdict for check in checks], "\n".join([wrong, *map(str, checks)]), digest

    with tempfile.TemporaryDirectory() as folder:
        try:
            wrong, verdicts, stories, digests = zip(*on_ranks(DEEPSPEED, work, job.config.ranks, plugin))
        except RanksFailed as failure:
            unchecked = outcome_of(job, plugin).result
            if unchecked == "wrong" and "certainly wrong" in failure.output:
                return "wrong", "mismatch", failure.output, ()
            return "failed", "" if unchecked in ("error", "hang") else HARMED, failure.output, ()
    assert verdicts.count(verdicts[0]) == len(verdicts), f"the ranks disagree on {job}"
    verdict = next((each for each in ("mismatch", "match") if each in verdicts[0]), "not checked")
    return "wrong" if wrong[0] else "right", verdict, stories[0], digests


def within_the_checks_limits(job, plugin):
    """It leaves out stock's Muon under ZeRO, steps whose gradients the script sets, and reads that may be clears."""
    job = job.with_config(muon=job.config.muon and (plugin.on or job.config.stage == 0))._replace(compiled=False)
    if job.config.muon and job.config.fp32_sums and job.config.precision == "bf16":  # DeepSpeed's own update stays
        job = job.with_config(clipping=0.0)
    if not plugin.on:  # what stock ignores, and what its optimizer does with a right gradient, are beyond the check too
        job = job.with_config(decay=0.0).with_actions(
            lambda each: Action("evaluate") if each.kind in ("clip", "forget") else each
        )
    left_out = ("halve", "spoil", *["read"] * job.reads_between_passes)
    job = job.with_actions(lambda each: each._replace(clear="hand") if each.clear == "hand if present" else each)
    return job.with_actions(lambda action: Action("evaluate") if action.kind in left_out else action)


def is_for_a_known_fault(job, plugin):
    """The reference sees only rounded weights, and ZeRO-3's only as shards, so it misses some faults."""
    races = plugin == STOCK and job.config.stage == 3 and job.config.persistent and release_is("<0.19.8")
    if races:  # stock might lose the race again, so that one fault is mended
        plugin = Plugin(disable=tuple(each.id for each in ds_gradfix.status() if each.id != "zero-stage3-gather-wait"))
    if races and checked(job, plugin)[:2] == ("right", "match"):
        return True
    return plugin == STOCK and bool(outcome_of(job).changes) and checked(job, PATCHED)[:2] == ("right", "match")


def is_beyond_gradients(job):
    """Whether it is right with only those two faults mended, which the docs list among those that the check misses."""
    others = tuple(each.id for each in ds_gradfix.status() if each.id not in BEYOND_GRADIENTS)
    return outcome_of(job, Plugin(disable=others)).result == "right"


def test_it_sees_a_recount_that_muons_update_hides():
    if not release_is(">=0.19.8"):
        pytest.skip("needs deepspeed >=0.19.8")
    job = Job(Config(1, 3, precision="bf16", fp32_sums=True, offload=True, muon=True), steps=((),), loop="twice")
    assert checked(job, Plugin(disable=("zero-stage1-recount",)))[1] == "mismatch"
    assert checked(job, PATCHED)[:2] == ("right", "match")


def test_drawn_jobs():
    chance, tally = random.Random(os.environ.get("DS_GRADFIX_TEST_SEED", "0")), collections.Counter()
    for number in range(LONG_RUN or 8):
        drawn = job_from([chance.randrange(256) for _ in range(ENTROPY)])
        for plugin in (STOCK, PATCHED):
            job = within_the_checks_limits(drawn, plugin)
            truth, verdict, story, digests = checked(job, plugin)
            if truth == "right" and number % 20 == 0 and outcome_of(job, plugin).digests != digests:
                truth, verdict = "other bits", HARMED
            if (truth, verdict) == ("right", "mismatch") and is_for_a_known_fault(job, plugin):
                truth = "a known fault that the reference misses"
            if (truth, verdict, plugin) == ("wrong", "match", STOCK) and is_beyond_gradients(job):
                truth = "wrong, though not in a gradient"
            tally[truth, verdict] += 1
            tally["right", "and deep"] += truth == "right" and "deep: covered" in story
            if (truth, verdict) not in (("right", "match"), ("wrong", "mismatch"), ("failed", "")):
                print(f"{truth}, but {verdict}, {plugin}: {job}\n{story}", flush=True)
        if number % 50 == 49:
            print(dict(tally), flush=True)
    print(dict(tally))
    assert tally["right", "and deep"]
    assert tally["failed", HARMED] == tally["other bits", HARMED] == 0
    assert tally["right", "mismatch"] == tally["right", "not checked"] == 0
    assert tally["wrong", "mismatch"] >= 99 * (tally["wrong", "match"] + tally["wrong", "not checked"])
