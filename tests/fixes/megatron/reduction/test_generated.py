"""Random jobs on Megatron-Core's DDP, stock and patched. DS_GRADFIX_TEST_JOBS=<count> runs more, and new ones."""

import os
from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, event, given, settings
from hypothesis import strategies as st
from megatron_job import WIDTH, Job, Net, Step, run
from support import require

from ds_gradfix.fixes import MEGATRON
from ds_gradfix.verify.ranks import RanksCrashed, RanksHung
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

pytestmark = pytest.mark.slow
LONG_RUN = int(os.environ.get("DS_GRADFIX_TEST_JOBS", 0))
ROUNDS = 3


def mostly(usual, *others, weight=3):
    return st.sampled_from([usual] * weight * len(others) + list(others))


@st.composite
def nets(draw):
    count = draw(st.integers(2, 5))
    route = draw(st.permutations(range(count)))
    route = draw(mostly(route, route[1:], [*route, route[0]], weight=2))
    some = st.frozensets(st.sampled_from(range(count)), max_size=2)
    frozen, checkpointed, experts = (draw(some) if draw(mostly(False, True, weight=2)) else frozenset() for _ in "abc")
    return Net(count, tuple(route), frozen, checkpointed, experts, draw(mostly(False, True)))


@st.composite
def whole_jobs(draw):
    """Most steps are regular, since only a job that stock gets right can be harmed."""
    models = draw(st.lists(nets(), min_size=1, max_size=2))
    habits = {
        "clearing": mostly("before", "after", "all", "by hand", weight=1),
        "micro_batches": st.integers(1, 3),
        "no_sync": mostly("but last", "never", "always", weight=2),
    }
    habit = {name: draw(choices) for name, choices in habits.items()}
    turns = [[(0,), (1,)], [(1,), (1,), (0,)], [(0,)], [(0, 1)], [(1,), (1, 0)]] if len(models) > 1 else [[(0,)]]
    steps = [dict(habit, nets=turn) for turn in draw(st.sampled_from(turns)) * ROUNDS]
    surprises = {
        **habits,
        "clearing": st.sampled_from(["before", "after", "all", "by hand", "never"]),
        "detour": st.sampled_from(["all skip", "one skips", "one reverses", "one idles"]),
        "mishap": st.sampled_from(["raises", "raises in no_sync", "dropped"]),
        "toggle": st.integers(0, 4),
    }
    for _ in range(draw(st.sampled_from([1, 0, 2, 3]))):
        name = draw(st.sampled_from(["detour", "mishap", *surprises]))
        steps[draw(st.integers(0, len(steps) - 1))][name] = draw(surprises[name])
    options = {
        "overlap_grad_reduce": draw(mostly(True, False, weight=9)),
        "bucket_size": draw(mostly(WIDTH * (WIDTH + 1), 1, 2 * WIDTH**2, 10**6, weight=1)),
        "use_distributed_optimizer": draw(mostly(False, True, weight=2)),
    }
    return Job(draw(mostly(2, 1, 3, weight=2)), options, tuple(models), tuple(Step(**step) for step in steps))


def judge(job, plugin):
    """The verdict, and each rank's outcome or else the error."""
    try:
        outcomes = on_ranks(MEGATRON, partial(run, job), job.ranks, plugin, idle_limit=3.0 if plugin.on else 1.0)
    except RanksHung as failure:
        return "hang", str(failure)
    except RanksCrashed as failure:
        return "error", str(failure)
    return "right" if max(outcome.comparison.error for outcome in outcomes) < 1e-4 else "wrong", outcomes


def may_lose_overlap(job):
    """The cases that patches/megatron-overlap-unused.md lists under Cost."""
    counts_differ = any(net.checkpointed and (net.tied or len(set(net.route)) < len(net.route)) for net in job.nets)
    return counts_differ or any(len(step.nets) > 1 or step.detour for step in job.steps)


def test_no_job_is_made_worse():
    require(MEGATRON)

    @settings(
        max_examples=LONG_RUN or 25,
        derandomize=not LONG_RUN,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # shrinking would start thousands of ranks
    )
    @given(whole_jobs())
    def check(job):
        (before, stock), (after, patched) = judge(job, STOCK), judge(job, PATCHED)
        event(f"stock {before}, patched {after}")
        assert after != "hang", patched
        assert after != "wrong" or before == "wrong", stock
        if before == "right":
            assert after == "right", patched
            for old, new in zip(stock, patched):
                assert new.comparison.digest == old.comparison.digest
                assert new.overlap[-1] >= old.overlap[-1] or may_lose_overlap(job)

    check()
