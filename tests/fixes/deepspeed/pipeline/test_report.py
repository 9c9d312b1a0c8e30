"""The pipeline patches report what stock would have got wrong, and nothing else."""

import functools
import logging

import pytest
import torch
from support import require, state_of

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry import Target
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as m
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.deepspeed.pipeline_models import Layer, constant, pair
from ds_gradfix.verify.trial import STOCK, on_ranks, run_fixture

BOUNDARY, SINGLE, TIED, IDLE = (
    f"pipeline-{name}" for name in ("boundary", "single-backward", "tied-gradients", "idle-stage")
)
SHARED_BUFFERS = Target("deepspeed.runtime.pipe.engine:PipelineEngine._allocate_or_extend_buffers")
ACTED, CHANGED = "acted", "changed"
# Without accumulation, and with ZeRO-1, no other patch has a part on any release.
Job = functools.partial(Pipeline, accumulation=1, config=m.ZERO1)


def growing(number):
    return m.floats(number, 2 + number)


def integer_before_float():
    first = Layer(lambda h: (h, constant(h).long(), h.sin()))
    return [first, Layer(lambda h, i, s: (h, i, s)), Layer(lambda h, i, s: h + i * s)]


class Shard(Layer):
    def forward(self, inputs):
        return super().forward(inputs) + torch.distributed.get_rank()


JOBS = {
    "plain": (Job(m.plain), {}),
    "bool_mask": (Job(pair(lambda h: (h, h > 0), torch.mul)), {}),
    "mask_with_the_workaround": (Job(pair(lambda h: (h, constant(h).requires_grad_()), torch.mul)), {}),
    "announced_shapes": (Job(m.plain, growing, with_engine=lambda _, engine: engine.reset_activation_shape()), {}),
    "tied": (Job(m.tied, m.tokens), {}),
    "equal_slices": (Job(m.plain, slices=2), {}),
    "new_shapes": (Job(m.plain, growing), {BOUNDARY: ACTED}),
    "unused_output": (Job(pair(lambda h: (h, h.sin()), lambda h, unused: h)), {BOUNDARY: ACTED}),
    "idle_stage": (Job(m.frozen_first_stage, m.tokens), {BOUNDARY: ACTED, IDLE: ACTED}),
    "complex": (
        Job(pair(lambda h: (h, torch.polar(constant(h), h)), lambda h, z: h + z.imag)),
        {BOUNDARY: CHANGED, SINGLE: CHANGED},
    ),
    "integer_before_float": (Job(integer_before_float, stages=3), {BOUNDARY: CHANGED, SINGLE: CHANGED}),
    "unequal_slices": (Job(lambda: [Shard(), Layer()], slices=2), {BOUNDARY: CHANGED}),
    "two_streams": (Job(m.two_streams), {SINGLE: CHANGED}),
    "two_streams_checkpointed": (Job(m.two_streams, config={**m.ZERO1, **m.REENTRANT}), {SINGLE: ACTED}),
    "tied_fp32_sums": (Job(m.tied, m.tokens, config=m.FP16_FP32_SUMS), {TIED: CHANGED}),
}


def what_happened(pipeline, device):
    lines, handler, before = [], logging.Handler(), ds_gradfix.report()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("ds_gradfix").addHandler(handler)
    pipeline.train(*pipeline.start(), range(2))
    return {name for name, _ in ds_gradfix.report().items() - before.items()}, lines


@pytest.mark.parametrize("name", JOBS)
def test_what_is_reported(name):
    require(DEEPSPEED)
    pipeline, wanted = JOBS[name]
    if name == "integer_before_float" and not SHARED_BUFFERS.exists():
        pytest.skip("this release gives gradients buffers of their own")
    fixture = pipeline.fixture(name, runs_on=">=0.15.4" if name == "tied_fp32_sums" else "")
    if obstacle := fixture.obstacle(DEEPSPEED):
        pytest.skip(obstacle)
    reports, logs = zip(*on_ranks(DEEPSPEED, functools.partial(what_happened, pipeline), fixture.ranks))
    acted, log = set().union(*reports), "\n".join(line for lines in logs for line in lines)
    said = {
        each: CHANGED if f"{each} changes results" in log else ACTED for each in acted & {BOUNDARY, SINGLE, TIED, IDLE}
    }
    assert said == {each: how for each, how in wanted.items() if state_of(each).state is ds_gradfix.State.APPLIED}
    if not wanted:
        assert run_fixture(DEEPSPEED, fixture, STOCK).digests == run_fixture(DEEPSPEED, fixture).digests
