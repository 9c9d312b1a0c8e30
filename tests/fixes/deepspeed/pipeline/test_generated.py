"""Random pipelines on real ranks, whose outputs change in structure, dtype and use between micro-batches."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_right, require
from torch.utils._pytree import tree_flatten

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as m
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline

pytestmark = pytest.mark.slow
SIDES = [
    lambda h: h.sin(),
    lambda h: h.double().cos().sum(1, keepdim=True),
    lambda h: h.mean(),
    lambda h: torch.polar(m.constant(h), h),
    lambda h: h.transpose(0, 1).exp().transpose(0, 1)[:, :, :1],
    lambda h: h.detach() * 2,
    lambda h: m.constant(h).long(),
    lambda h: m.constant(h).bfloat16(),
    lambda h: m.constant(h) > 1,
    lambda h: h,
    lambda h: None,
    lambda h: 0.25,
]
CONTAINERS = [tuple, list, lambda items: dict(enumerate(items)), lambda items: {"inner": [tuple(items)]}]


class RandomLayer(m.Layer):
    """What it uses, makes and passes on depends on its seed and on the micro-batch's number."""

    def __init__(self, seed, frozen, last):
        super().__init__(self.mix, frozen)
        self.seed, self.last = seed, last

    def mix(self, hidden, number, received=()):
        choices = random.Random(f"{self.seed} {int(number)}")
        sides = [side for side in tree_flatten(received)[0] if side is not None]
        for side in choices.sample(sides, choices.randint(0, len(sides))):
            side = torch.as_tensor(side)
            hidden = hidden + 0.3 * (side.imag if side.is_complex() else side).float()
        if self.last:
            return hidden
        made = [choices.choice(SIDES)(hidden) for _ in range(choices.randint(0, 3))]
        kept = choices.sample(sides, choices.randint(0, min(2, len(sides))))
        return hidden.detach() if choices.random() < 0.1 else hidden, number, choices.choice(CONTAINERS)(made + kept)


@st.composite
def pipelines(draw):
    stages = draw(st.integers(2, 4))
    count = stages * draw(st.integers(1, 2))
    seeds = [draw(st.integers(0, 1000)) for _ in range(count)]
    frozen = [draw(st.booleans()) for _ in range(count - 1)] + [False]
    lengths = draw(st.lists(st.sampled_from([1, 2, 5, 40]), min_size=1, max_size=4))

    def batch(number):
        inputs, labels = m.floats(number, lengths[number % len(lengths)])
        return (inputs, torch.tensor(number)), labels

    return Pipeline(
        lambda: [RandomLayer(seeds[i], frozen[i], i == count - 1) for i in range(count)],
        batch,
        stages=stages,
        accumulation=draw(st.integers(1, 6)),
        clip=draw(st.sampled_from([0.0, 0.1])),
        config={**draw(st.sampled_from([{}, m.REENTRANT, m.NON_REENTRANT])), **draw(st.sampled_from([{}, m.ZERO1]))},
    )


def test_random_pipelines_match_single_process_pytorch():
    require(DEEPSPEED)

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(pipelines())
    def check(pipeline):
        assert_right(DEEPSPEED, pipeline.fixture("generated"))

    check()
