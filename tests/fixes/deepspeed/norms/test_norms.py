"""Bad steps, edited gradients and clipping, beyond the shipped fixtures."""

import math
import tempfile
from functools import partial

import pytest
import torch
from update_support import assert_all_keep_their_bits, assert_all_right, checked, each_of

import ds_gradfix
from ds_gradfix.verify.fixtures.deepspeed import norms, wrapped_updates
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as models
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, RATE, train, zero
from ds_gradfix.verify.fixtures.deepspeed.half_precision import FP16_ON_CPU, FP32_SUMS, NO_SCALE
from ds_gradfix.verify.fixtures.deepspeed.known_gradients import backward, everywhere, spike, steps, two_halves
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline

EVERY_ZERO = [zero(1), zero(2), zero(3), zero(2, offload=True), zero(3, offload=True)]


def test_a_bad_step_is_skipped_under_every_zero():
    configs = [{**precision, **each, "gradient_clipping": 100.0} for each in EVERY_ZERO for precision in ({}, BF16)]
    assert_all_right(each_of(norms.bad_step, [*configs, FP32_SUMS], good=(0.5, 1.5)))


def test_a_bad_step_on_one_stage_is_skipped_on_both():
    def run(device, config):
        pipeline = Pipeline(lambda: models.plain(2), steps=1, rate=2.0, config=config)
        engine, layers = pipeline.start()
        hooks = [layers[0].linear.bias.register_hook(lambda gradient: gradient * math.nan)] if 0 in layers else []
        pipeline.train(engine, layers, range(1))
        for hook in hooks:
            hook.remove()
        return pipeline.rows(layers, pipeline.train(engine, layers, range(1)), device)

    assert_all_right(each_of(run, [models.ZERO1, models.BF16_FP32_SUMS]), tolerance=0.1)


@pytest.mark.parametrize("stage", [2, 3])
def test_stock_goes_on_after_a_skipped_step(stage):
    """Stock would never lower an overflow flag that it found in the optimizer or in a checkpoint."""

    def run(device):
        first = two_halves(device, zero(stage))
        steps(first, 1.0, spike(math.nan))
        with tempfile.TemporaryDirectory() as folder:
            first.save_checkpoint(folder)
            ds_gradfix.revert()
            second = two_halves(device, zero(stage))
            second.load_checkpoint(folder)
        return [("weights", steps(each, 1.0), everywhere(-2 * RATE)) for each in (first, second)]

    assert_all_right([run], ranks=1, runs_on=">=0.16.4")


def test_gradients_can_be_read_after_a_skipped_step():
    def run(device):
        from deepspeed.utils import safe_get_full_grad

        engine = two_halves(device, zero(2))
        steps(engine, spike(math.inf))
        backward(engine, 3.0)
        return [("gradient", safe_get_full_grad(engine.module.halves[0].weight), torch.full((1, 4), 3.0))]

    assert_all_right([run])


def test_a_wholly_masked_batch_takes_its_step():
    def run(device):
        engine = two_halves(device, FP32_SUMS, partial(torch.optim.SGD, lr=RATE, momentum=0.5))
        return [("weights", steps(engine, 1.0, 0.0), everywhere(-1.5 * RATE))]

    assert_all_right([run], ranks=1)


@pytest.mark.parametrize(
    ("stage", "setter", "runs_on"),
    [
        (1, "safe_set_full_grad", ">=0.15.3"),
        (3, "safe_set_full_grad", ">=0.15.3"),
        (3, "safe_set_local_grad", ">=0.15.3"),
        (2, "safe_update_full_grad_vectorized", ">=0.16.9"),
        (3, "safe_update_full_grad_vectorized", ">=0.16.9"),
    ],
)
def test_every_way_to_set_an_offloaded_gradient(stage, setter, runs_on):
    assert_all_right([partial(norms.edited, stage=stage, setter=setter)], runs_on=runs_on)


def test_other_ways_to_set_the_sums_of_bf16():
    runs = [partial(wrapped_updates.halved, config=wrapped_updates.IMMEDIATE)]
    assert_all_right([*runs, partial(wrapped_updates.halved, vectorized=True)], runs_on=">=0.16.9")


def test_other_norms():
    assert_all_right([partial(norms.clipped_by_hand, norm_type=order) for order in (0.5, 2, 3, math.inf)], ranks=1)


def test_a_tied_layers_bias_under_each_wrapper():
    configs = [models.ZERO1, models.FP16, models.BF16_FP32_SUMS]
    pipelines = [norms.TiedWithBias(norms.tied_with_bias, models.tokens, clip=0.1, rate=8.0, config=c) for c in configs]
    assert_all_right([each.run for each in pipelines], tolerance=0.05)


def test_predivision_at_every_stage():
    configs = [{**norms.PREDIVIDED, **zero(3, reduce_scatter=False, contiguous_gradients=False)}]
    configs += [{**norms.PREDIVIDED, **zero(stage, reduce_scatter=False)} for stage in (0, 1, 2)]
    assert_all_right(each_of(train, configs, micro_batches=2, steps=1))


def test_predivision_with_sequence_parallelism():
    def run(device):
        from deepspeed.utils import groups

        groups._get_sequence_parallel_world_size = lambda: 2  # both ranks hold a part of one sequence
        groups._get_sequence_parallel_group = lambda: torch.distributed.group.WORLD
        engine = two_halves(device, {**norms.PREDIVIDED, **zero(2, reduce_scatter=False)})
        return [("weights", steps(engine, 1.0), everywhere(-2 * RATE))]

    assert_all_right([run])


def test_the_fused_wrapper_does_not_decay_frozen_weights():
    run = partial(wrapped_updates.frozen_half, config=NO_SCALE, optimizer=wrapped_updates.decaying_fused_sgd)
    assert_all_right([run], ranks=1, runs_on_cpu=FP16_ON_CPU)


def test_right_jobs_keep_every_bit():
    runs = each_of(train, [{**each, **norms.CLIPPED} for each in EVERY_ZERO], micro_batches=1, steps=2)
    runs.append(partial(train, config={"gradient_clipping": 100.0}, model=norms.SparseLookup, micro_batches=1))
    assert_all_keep_their_bits(runs, tolerance=1e-3)


def test_the_check_passes_mended_jobs():
    runs = [
        partial(train, config=norms.CLIPPED, model=norms.SparseLookup, micro_batches=1, steps=1),
        partial(train, config={**norms.PREDIVIDED, **zero(3, reduce_scatter=False)}, micro_batches=1, steps=1),
        partial(wrapped_updates.frozen_half, config=NO_SCALE, optimizer=wrapped_updates.decaying_sgd),
        wrapped_updates.used_twice,
        norms.TiedWithBias(norms.tied_with_bias, models.tokens, clip=0.1).run,
    ]
    assert_all_right(list(map(checked, runs)), tolerance=1e-3, runs_on=">=0.16.8")
