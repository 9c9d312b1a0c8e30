"""fp16 and bf16 through DeepSpeed's optimizer wrappers, beyond the shipped fixtures."""

from functools import partial

import pytest
import torch
from support import assert_proves, assert_right, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed import half_precision as half
from ds_gradfix.verify.fixtures.deepspeed import output_hooks as hooks
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import (
    BF16,
    HALF_TOLERANCE,
    RATE,
    sgd,
    train,
    trainer_loop,
    zero,
)

either_wrapper = pytest.mark.parametrize("optimizer", [sgd, half.fused_sgd])


@pytest.fixture(autouse=True)
def deepspeed():
    require(DEEPSPEED)


def fixture(run, ranks=1, tolerance=HALF_TOLERANCE, **options):
    return Fixture("half", "", run, ranks, tolerance, runs_on_cpu=half.FP16_ON_CPU, **options)


@either_wrapper
@pytest.mark.parametrize(
    "job",
    [
        {"config": half.GROWING_SCALE, "model": hooks.LossAndLogits},
        {"config": half.GROWING_SCALE, "model": hooks.Dataclass, "loop": trainer_loop},
        {"config": {**half.GROWING_SCALE, "gradient_clipping": 0.3}, "loop": hooks.module_loop},
        {"config": {**BF16, "gradient_clipping": 0.5}, "model": hooks.LossAndLogits, "route": lambda b: "ab"[b.rank]},
    ],
    ids=["logits", "trainer", "clipped", "bf16"],
)
def test_without_zero(job, optimizer):
    assert_right(DEEPSPEED, fixture(partial(train, optimizer=optimizer, micro_batches=3, **job), ranks=2))


@pytest.mark.parametrize(("stage", "optimizer"), [(0, sgd), (0, half.fused_sgd), (1, sgd), (3, sgd)])
def test_an_overflow_skips_the_step_and_leaves_nothing_behind(stage, optimizer):
    def steps(device):
        engine = half.one_weight(device, {**half.GROWING_SCALE, **zero(stage)}, optimizer=optimizer)
        # fp16 holds 8192, but not 8192 times the scale of 16.
        rows = [("skipped", half.feed(engine, [8192.0]) + 1, torch.tensor(1.0))]
        rows.append(("halved scale", torch.tensor(float(engine.optimizer.loss_scale)), torch.tensor(8.0)))
        rows.append(("later steps", half.feed(engine, [1.0] * 3), torch.tensor(-3 * RATE)))
        assert engine.optimizer.loss_scale > 8
        assert engine.skipped_steps == 1
        return rows

    assert_right(DEEPSPEED, fixture(steps, tolerance=1e-6, runs_on=">=0.16.0" if stage == 3 else ""))


@either_wrapper
def test_the_scale_keeps_small_gradients_alive(optimizer):
    def step(device):
        config = {"fp16": {"enabled": True, "initial_scale_power": 15}}
        engine = half.one_weight(device, config, optimizer=optimizer)
        engine.optimizer.param_groups[0]["lr"] = 2.0**30
        engine.backward(engine(torch.ones(1).half()).float().sum() * 2.0**-30)
        engine.step()
        return [("weight", engine.module.weight.reshape(()), torch.tensor(-1.0))]

    assert_right(DEEPSPEED, fixture(step, tolerance=1e-6))


@either_wrapper
def test_the_reported_norm_holds_no_scale(optimizer):
    def norm(device):
        engine = half.one_weight(device, half.STATIC_SCALE, optimizer=optimizer)
        half.feed(engine, [3.0])
        return [("norm", torch.tensor(float(engine.get_global_grad_norm())), torch.tensor(3.0))]

    assert_right(DEEPSPEED, fixture(norm, tolerance=1e-6, runs_on=">=0.18.3"))


@pytest.mark.parametrize(
    ("config", "runs_on"),
    [
        (half.STATIC_SCALE, ""),
        (half.FP32_SUMS, ""),
        ({**half.FP32_SUMS, **zero(0)}, "<0.18.5"),
    ],
    ids=["fp16", "fp32_sums", "fp32_sums_without_zero"],
)
def test_checkpoints_resume(config, runs_on):
    assert_right(DEEPSPEED, fixture(partial(half.resumed, config=config), tolerance=1e-6, runs_on=runs_on))


def test_fp32_sums_with_immediate_updates():
    config = {**half.FP32_SUMS, "bf16": {"enabled": True, "immediate_grad_update": True}}
    assert_right(DEEPSPEED, fixture(partial(train, config=config, model=hooks.Dataclass, loop=trainer_loop), ranks=2))


def test_bf16_adam():
    assert_right(DEEPSPEED, fixture(partial(half.with_adam, config=BF16), tolerance=1e-2))


@pytest.mark.parametrize(
    "config",
    [half.NO_SCALE, {**half.STATIC_SCALE, **zero(1)}, {**BF16, **zero(1)}],
    ids=["fp16_unscaled", "fp16_zero1", "bf16_zero1"],
)
def test_right_jobs_keep_every_bit(config):
    assert_proves(DEEPSPEED, fixture(partial(train, config=config, model=hooks.Logits, micro_batches=3)))
