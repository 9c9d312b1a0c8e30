"""pipeline-shortcuts saves work, and changes neither a bit nor the order of DeepSpeed's instructions."""

import functools
import weakref
from dataclasses import replace

import pytest
import torch
from support import assert_right, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as m
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.deepspeed.pipeline_models import Layer
from ds_gradfix.verify.trial import PATCHED, Plugin, on_ranks

WITHOUT = Plugin(disable=("pipeline-shortcuts",))
LARGE = Pipeline(lambda: m.plain(3), functools.partial(m.floats, length=1024), stages=3)


@pytest.fixture(autouse=True)
def _deepspeed():
    require(DEEPSPEED)


@pytest.mark.parametrize(
    "pipeline",
    [
        LARGE,
        replace(LARGE, layers=m.two_streams, stages=2, config=m.REENTRANT),
        Pipeline(m.plain, config={"gradient_predivide_factor": 3.0}),
    ],
    ids=["large", "checkpointed", "predivided"],
)
def test_the_bits_are_the_same(pipeline):
    on, off = (assert_right(DEEPSPEED, pipeline.fixture("bits"), plugin) for plugin in (PATCHED, WITHOUT))
    assert on.digests == off.digests


def test_instructions_run_in_deepspeeds_order_also_after_the_batch_grows():
    def orders(device):
        from deepspeed.runtime.pipe.schedule import TrainSchedule

        engine, _ = LARGE.start()
        ran, wanted = [], []

        def noting(kind, instruction):
            return lambda self, **options: (ran.append((kind, options)), instruction(self, **options))

        engine._INSTRUCTION_MAP = {kind: noting(kind, each) for kind, each in engine._INSTRUCTION_MAP.items()}
        for count in (3, 3, 5):
            engine.set_train_batch_size(count * m.MICRO_BATCH)
            engine.train_batch(map(m.floats, range(count)))
            wanted += [(type(each), each.kwargs) for step in TrainSchedule(count, 3, engine.stage_id) for each in step]
        return ran == wanted, type(engine).__setattr__ is torch.nn.Module.__setattr__

    assert on_ranks(DEEPSPEED, orders, 3) == [(True, True)] * 3


@pytest.mark.parametrize(
    ("replicas", "plugin", "reduces"), [(1, PATCHED, False), (1, WITHOUT, True), (2, PATCHED, True)]
)
def test_only_a_lone_replica_skips_its_all_reduce(replicas, plugin, reduces):
    def work(device):
        pipeline, calls = Pipeline(m.plain, stages=2 // replicas, replicas=replicas), []
        engine, layers = pipeline.start()
        reduce = engine.allreduce_bucket
        engine.allreduce_bucket = lambda *args, **kwargs: calls.append(1) or reduce(*args, **kwargs)
        pipeline.train(engine, layers, range(1))
        return bool(calls)

    assert on_ranks(DEEPSPEED, work, 2, plugin) == [reduces] * 2


@pytest.mark.parametrize(("plugin", "is_freed"), [(PATCHED, True), (WITHOUT, False)])
def test_a_sent_output_is_freed_before_its_backward_pass(plugin, is_freed):
    def freed_in_time(device):
        verdicts = []

        def watched(hidden):
            output = hidden + 1
            reference = weakref.ref(output.untyped_storage())
            hidden.register_hook(lambda gradient: verdicts.append(reference() is None))
            return output

        pipeline = replace(LARGE, layers=lambda: [Layer(watched), Layer(watched), Layer()])
        pipeline.train(*pipeline.start(), range(1))
        return verdicts

    assert on_ranks(DEEPSPEED, freed_in_time, 3, plugin)[:2] == [[is_freed] * LARGE.accumulation] * 2
