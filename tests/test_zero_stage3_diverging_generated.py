"""Drawn ZeRO-3 jobs whose ranks take different routes. Set DS_GRADFIX_TEST_JOBS, and its seed, for a long run."""

import collections
import os
import random

from jobs.outcome import outcome_of
from jobs.strategies import ENTROPY, job_from
from support import require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.diverging_ranks import PATCH_ID


def diverging_jobs(seed):
    chance = random.Random(seed)
    while True:
        job = job_from(chance.randbytes(ENTROPY))
        if job.config.stage == 3 and job.config.ranks > 1 and not job.config.tensor_parallel:
            yield job.with_model(route_varies="rank")


def fails_without_diverging(job):
    """Whether the default patches also stop it when all ranks take the route of one of them."""
    return any(
        outcome_of(job.with_model(route=route, route_varies=varies)).result == "error"
        for route, varies in ((job.model.route, "micro-batch"), (job.model.route, ""), *((each, "") for each in "abc"))
    )


def test_drawn_jobs(monkeypatch):
    require(DEEPSPEED)
    endings, bad = collections.Counter(), []
    count, seed = int(os.environ.get("DS_GRADFIX_TEST_JOBS", "4")), os.environ.get("DS_GRADFIX_TEST_SEED", "0")
    for _, job in zip(range(count), diverging_jobs(seed)):
        with monkeypatch.context() as environment:
            environment.setenv("DS_GRADFIX_ENABLE", PATCH_ID)
            outcome = outcome_of(job)
        endings[outcome.result] += 1
        if outcome.result != "right" and not (outcome.result == "error" and fails_without_diverging(job)):
            bad.append(f"{outcome}\n{job}")
    print(dict(endings))
    assert not bad, "\n\n".join(bad)
    assert endings["right"] > count / 2
