"""`torch_autocast`, beyond the shipped fixtures."""

import tempfile
from functools import partial

import torch
from update_support import assert_all_keep_their_bits, assert_all_right, checked, each_of

import ds_gradfix
from ds_gradfix.verify.fixtures.deepspeed import autocast
from ds_gradfix.verify.fixtures.deepspeed.autocast import AUTOCAST, CAST_BF16, CAST_FP16
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, HALF_TOLERANCE, RATE, train, zero
from ds_gradfix.verify.fixtures.deepspeed.half_precision import STATIC_SCALE
from ds_gradfix.verify.fixtures.deepspeed.known_gradients import everywhere, spike, steps, two_halves

EVERY_STAGE = [zero(0), zero(1), zero(2), zero(3), zero(2, offload=True), zero(3, offload=True)]
CLIPPED = {"gradient_clipping": 0.1}


def test_the_scale_backs_off_and_is_removed_before_clipping():
    assert_all_right(each_of(autocast.backs_off_and_clips, EVERY_STAGE), runs_on=AUTOCAST)


def test_small_gradients_survive():
    assert_all_right(each_of(autocast.tiny_gradients, EVERY_STAGE[1:4]), ranks=1, runs_on=AUTOCAST)


def test_with_weights_in_half_precision():
    configs = [{**precision, **zero(stage)} for precision in (BF16, STATIC_SCALE) for stage in (2, 3)]
    assert_all_right(each_of(autocast.backs_off_and_clips, configs), ranks=1, tolerance=0.01, runs_on=">=0.18.3")


def test_an_overflow_in_one_partition_skips_the_whole_step():
    def run(device, config):
        engine = two_halves(device, {**CAST_FP16, **config})
        steps(engine, 0.25)  # the gradient of the loss alone overflows at the first scale
        weights = steps(engine, spike(4.0, others=0.25), 0.25)
        norm = torch.tensor(float(engine.get_global_grad_norm()))
        return [("weights", weights, everywhere(-0.25 * RATE)), ("norm", norm, everywhere(0.25).norm())]

    assert_all_right(each_of(run, EVERY_STAGE[1:]), runs_on=AUTOCAST)


def test_the_scale_grows_between_steps():
    def run(device):
        engine = two_halves(device, {**CAST_FP16, **zero(2)})
        scaler = engine.optimizer.torch_autocast_gradscaler = torch.amp.GradScaler(device.type, 2, growth_interval=1)
        weights = steps(engine, 1.0, 1.0, 1.0)
        assert scaler.get_scale() == 16
        return [("weights", weights, everywhere(-3 * RATE))]

    assert_all_right([run], ranks=1, runs_on=AUTOCAST)


def test_a_pipeline_under_zero():
    run = partial(autocast.overflow_on_first_stage, config=zero(1))
    assert_all_right([run], tolerance=0.01, runs_on=AUTOCAST)


def test_bf16_is_clipped_without_a_scale():
    configs = [{**CAST_BF16, **CLIPPED, **zero(stage)} for stage in (1, 2, 3)]
    assert_all_right(each_of(train, configs, micro_batches=2, steps=1), tolerance=HALF_TOLERANCE, runs_on=AUTOCAST)


def test_zero3_beside_another_engine():
    assert_all_right([partial(autocast.beside_another_engine, stage=3)], ranks=1, runs_on=AUTOCAST)


def test_stock_resumes_from_a_patched_checkpoint():
    def run(device):
        config = {**CAST_FP16, **zero(2, reduce_bucket_size=1000)}
        first = two_halves(device, config)
        steps(first, 0.25, 0.25, 4.0)  # the first and the last overflow
        with tempfile.TemporaryDirectory() as folder:
            first.save_checkpoint(folder)
            ds_gradfix.revert()
            second = two_halves(device, config)
            second.load_checkpoint(folder)
        second.backward(second(everywhere(1.0).to(device)) / 4)
        second.step()
        return [("weights", steps(second), everywhere(-0.5 * RATE))]

    assert_all_right([run], ranks=1, runs_on=AUTOCAST)


def test_right_jobs_keep_every_bit():
    configs = [{**cast, **zero(stage, reduce_bucket_size=1000)} for cast in (CAST_FP16, CAST_BF16) for stage in (1, 3)]
    runs = each_of(train, configs, micro_batches=4, steps=2)
    assert_all_keep_their_bits(runs, tolerance=HALF_TOLERANCE, runs_on=">=0.17.6")


def test_the_check_passes_mended_jobs():
    runs = each_of(train, [{**CAST_FP16, **CLIPPED, **each} for each in EVERY_STAGE[:4]], micro_batches=4, steps=1)
    assert_all_right(list(map(checked, runs)), tolerance=0.01, runs_on=AUTOCAST)
