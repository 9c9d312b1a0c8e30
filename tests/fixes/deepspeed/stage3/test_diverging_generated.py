"""Drawn ZeRO-3 jobs whose ranks take different routes. Set DS_GRADFIX_TEST_JOBS, and its seed, for a long run."""

import collections
import os
import random

import pytest
from jobs.job import Action, Config, Job, Model
from jobs.outcome import outcome_of
from jobs.strategies import ENTROPY, job_from
from support import require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.diverging_ranks import PATCH_ID

pytestmark = pytest.mark.slow


def diverging_jobs(seed):
    chance = random.Random(seed)
    while True:
        job = job_from(chance.randbytes(ENTROPY))
        config = job.config
        if config.stage == 3 and config.ranks > 1 and not (config.tensor_parallel or config.muon or config.hpz):
            yield job.with_model(route_varies="rank")


def fails_without_diverging(job, outcome):
    """Whether the default patches stop it with the same kind of error when all ranks take the routes of one of them."""

    def kind(detail):
        return detail.split(": ")[1:2]

    def alike(leader):
        class Alike(Job):
            def route(self, rank, step, number):
                return job.route(leader, step, number)

        return outcome_of(Alike(*job))

    others = map(alike, range(job.config.ranks))
    return outcome.result == "error" and any(kind(other.detail) == kind(outcome.detail) for other in others)


def test_drawn_jobs(monkeypatch):
    require(DEEPSPEED)
    endings, bad = collections.Counter(), []
    count, seed = int(os.environ.get("DS_GRADFIX_TEST_JOBS", "4")), os.environ.get("DS_GRADFIX_TEST_SEED", "0")
    for _, job in zip(range(count), diverging_jobs(seed)):
        with monkeypatch.context() as environment:
            environment.setenv("DS_GRADFIX_ENABLE", PATCH_ID)
            outcome = outcome_of(job)
        endings[outcome.result] += 1
        if outcome.result != "right" and not fails_without_diverging(job, outcome):
            bad.append(f"{outcome}\n{job}")
    print(dict(endings))
    assert not bad, "\n\n".join(bad)
    assert endings["right"] > count / 2


def test_a_second_engines_pass_that_ends_early_on_one_rank_is_cleared_once(monkeypatch):
    require(DEEPSPEED)
    monkeypatch.setenv("DS_GRADFIX_ENABLE", PATCH_ID)
    job = Job(
        Config(stage=3, ranks=3, bucket=50, micro_batches=2),
        Model(width=3, frozen=("stem",), checkpoint="reentrant", returns="dict", route="abc", route_varies="rank"),
        steps=((), (Action("freeze", layer="b"), Action("rival", before=1)), ()),
        seed=36,
    )
    assert outcome_of(job).result == "right"
