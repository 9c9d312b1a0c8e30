"""Stages with little or nothing to train, tied weights and uneven replicas, under each of DeepSpeed's optimizers."""

from dataclasses import replace

import pytest
import torch
from support import assert_right, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as m
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.deepspeed.pipeline_models import Layer, Table

pytestmark = pytest.mark.slow

# config, tolerance: updates are read from the weights, so they carry the weights' rounding
OPTIMIZERS = {
    "fp32": ({}, 1e-4),
    "zero1": (m.ZERO1, 1e-4),
    "fp16": (m.FP16, 0.02),
    "fp16_zero1": ({**m.FP16, **m.ZERO1}, 0.02),
    "fp16_zero1_fp32_sums": (m.FP16_FP32_SUMS, 0.02),
    "bf16": (m.BF16, 0.1),
    "bf16_zero1": ({**m.BF16, **m.ZERO1}, 0.1),
    "bf16_fp32_sums": (m.BF16_FP32_SUMS, 0.1),
}


def only_a_tied_head():
    table, first, _, head = m.tied()
    return [table, first, torch.tanh, head]


MODELS = {
    "frozen_stage": Pipeline(m.frozen_first_stage, m.tokens),
    "frozen_stage_replicas": Pipeline(m.frozen_first_stage, m.tokens, replicas=2, only_trainable=True),
    "no_parameters": Pipeline(lambda: [Layer(), torch.sin, Layer(), torch.tanh], stages=4),
    "cut_off_stage": Pipeline(lambda: [Table(), Layer(torch.detach), Layer(), Layer()], m.tokens),
    "tied": Pipeline(m.tied, m.tokens),
    "tied_on_one_stage": Pipeline(lambda: m.tied(head_trains=False), m.tokens),
    "tied_frozen": Pipeline(lambda: m.tied(frozen=True), m.tokens),
    "only_a_tied_head": Pipeline(only_a_tied_head, m.tokens),
    "uneven_replicas": Pipeline(m.branching, m.numbered, replicas=2),
}


# Clipping hides a wrongly scaled gradient, so every model runs without it. These also put the norm to the test.
CLIPPED = ("frozen_stage_replicas", "no_parameters", "tied", "only_a_tied_head", "uneven_replicas")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("model", "clip"), [*((model, 0.0) for model in MODELS), *((model, 0.1) for model in CLIPPED)])
def test_training_matches(model, clip, optimizer):
    require(DEEPSPEED)
    config, tolerance = OPTIMIZERS[optimizer]
    pipeline = replace(MODELS[model], config=config, clip=clip, rate=2.0, steps=2 if clip else 1)
    needs = ">=0.16.8" if optimizer == "fp16" and pipeline.replicas > 1 else ""  # to reduce fp16 on the CPU
    assert_right(DEEPSPEED, pipeline.fixture(model, tolerance=tolerance, runs_on_cpu=needs))
