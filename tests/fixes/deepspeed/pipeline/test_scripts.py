"""The pipeline patches under scripts that stall a rank, go on after an error, or build and destroy engines."""

import os
import time
from dataclasses import replace

import pytest
import torch.distributed as dist
from support import assert_right, require

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as m
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

PLAIN = Pipeline(m.plain)


@pytest.fixture(autouse=True)
def _deepspeed():
    require(DEEPSPEED)


def assert_right_with(run, pipeline=PLAIN):
    assert_right(DEEPSPEED, pipeline.fixture("script")._replace(run=run))


def stall(ranks):
    os.environ["DS_GRADFIX_TIMEOUT"] = "0.1"
    time.sleep(0.6 * (dist.get_rank() in ranks))


@pytest.mark.parametrize(
    ("pipeline", "slow_ranks"),
    [(replace(PLAIN, stages=1, replicas=2), [1]), (Pipeline(m.frozen_first_stage, m.tokens, config=m.ZERO1), [1])],
    ids=["another replica", "beside an idle stage"],
)
def test_a_rank_that_is_slow_to_build_its_engine(pipeline, slow_ranks):
    def run(device):
        import deepspeed

        build = deepspeed.PipelineEngine.__init__
        deepspeed.PipelineEngine.__init__ = lambda *args, **kwargs: (stall(slow_ranks), build(*args, **kwargs))[1]
        # NCCL's broadcast does not hold the sender back. The replicas start from the same weights anyway.
        deepspeed.DeepSpeedEngine._broadcast_model = lambda engine: None
        return pipeline.run(device)

    assert_right_with(run, pipeline)


def test_a_rank_that_is_slow_to_reach_its_first_patched_step():
    def run(device):
        ds_gradfix.revert()
        engine, layers = PLAIN.start()
        ds_gradfix.apply()
        stall([1])
        return PLAIN.rows(layers, PLAIN.train(engine, layers, range(2)), device)

    assert_right_with(run)


def fail_to_load(engine):
    if engine.is_first_stage():
        with pytest.raises(ZeroDivisionError):
            engine.train_batch(1 / 0 for _ in "a")


def fail_in_the_optimizer(engine):
    engine.optimizer.step = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        engine.train_batch(PLAIN.batches(7))
    del engine.optimizer.step
    engine.module.zero_grad()


@pytest.mark.parametrize("fail", [fail_to_load, fail_in_the_optimizer])
def test_a_script_can_go_on_after_an_error_that_leaves_the_stages_in_step(fail):
    def stumble(step, engine):
        fail(engine)
        engine.timers.timers.clear()  # DeepSpeed leaves the step's timer running

    assert_right_with(replace(PLAIN, with_engine=stumble).run)


def test_a_destroyed_engine_leaves_no_more_than_on_stock():
    def leftovers(device):
        engines, pipeline = [], replace(PLAIN, config=m.ZERO1)  # without ZeRO, stock 0.18.4 crashes
        for _ in range(2):
            engine, layers = pipeline.start()
            pipeline.train(engine, layers, range(1))
            engine.destroy()
            engines.append(engine)
        dist.barrier()
        return len(dist.distributed_c10d._world.pg_map), *(len(os.listdir(f"/proc/self/{k}")) for k in ("task", "fd"))

    assert on_ranks(DEEPSPEED, leftovers, 2, PATCHED) == on_ranks(DEEPSPEED, leftovers, 2, STOCK)


def test_a_destroyed_engine_still_trains_as_on_stock():
    assert_right_with(replace(PLAIN, with_engine=lambda step, engine: engine.destroy()).run)


def test_patches_turned_off_and_on_between_steps():
    pipeline = replace(PLAIN, steps=3, with_engine=lambda step, engine: (ds_gradfix.revert(), ds_gradfix.apply()))
    assert_right_with(pipeline.run)


def test_two_engines_take_turns():
    def run(device):
        started = [PLAIN.start(), PLAIN.start()]
        for step in range(2):
            losses = [PLAIN.train(engine, layers, range(step, step + 1)) for engine, layers in started]
        return [row for (_, layers), loss in zip(started, losses) for row in PLAIN.rows(layers, loss, device)]

    assert_right_with(run)
