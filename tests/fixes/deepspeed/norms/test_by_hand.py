"""Scripts that clip with torch's functions, and jobs that skip their steps."""

import math
from functools import partial

import pytest
import torch.distributed as dist
from scripted import assert_keeps_its_bits, assert_matches
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from ds_gradfix.verify.fixtures.deepspeed.both_ways import batch, is_plain, loss_of, run_pass, train
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, HALF_TOLERANCE, zero
from ds_gradfix.verify.fixtures.deepspeed.scripts import clipped_by_hand, spoilt_in_every_step

FP16 = {"fp16": {"enabled": True, "loss_scale": 64}}
REQUESTS = {
    "a part": lambda model: clip_grad_norm_(model.head.parameters(), 0.1),
    "largest value": lambda model: clip_grad_norm_(model.parameters(), 0.1, norm_type=math.inf),
    "values": lambda model: clip_grad_value_(model.parameters(), 0.1),
}
CONFIGS = {
    "zero2_fp16": {**zero(2), **FP16},
    "zero2_offload": zero(2, offload=True),
    "zero3": zero(3),
    "bf16_sums": {**zero(1), **BF16, "data_types": {"grad_accum_dtype": "fp32"}},
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("clip", REQUESTS.values(), ids=REQUESTS)
def test_other_requests_than_the_whole_norm(clip, config):
    tolerance = HALF_TOLERANCE if config.keys() & {"fp16", "bf16"} else 1e-4
    assert_matches(partial(clipped_by_hand, clip=clip), config, tolerance=tolerance, runs_on=">=0.15.3")


def test_zero3_on_ranks_that_do_not_divide_the_weights():
    assert_matches(partial(clipped_by_hand, clip=REQUESTS["values"]), zero(3), 3, runs_on=">=0.15.3")


@pytest.mark.parametrize("clip", REQUESTS.values(), ids=REQUESTS)
def test_a_rank_whose_partition_has_no_gradient_takes_part(clip):
    def script(build):
        engine = build()
        for name, param in engine.module.named_parameters():
            param.requires_grad_(name.startswith("head"))
        run_pass(engine, 0)
        clip(engine.module)
        engine.step()
        return engine

    assert_matches(script, zero(1, offload=True), runs_on=">=0.15.3")


@pytest.mark.parametrize("config", [zero(1, offload=True), zero(2, offload=True), zero(3)], ids=["1", "2", "3"])
def test_a_call_after_the_update_clips_nothing(config):
    def script(build):
        engine = build()
        for number in range(3):
            train(engine, number)
            clip_grad_norm_(engine.module.parameters(), 0.1)
        return engine

    assert_keeps_its_bits(script, config)


def test_two_engines_share_one_norm():
    def script(build):
        first, second = build(), build()
        run_pass(first, 0)
        run_pass(second, 1)
        clip_grad_norm_([*first.module.parameters(), *second.module.parameters()], 0.1)
        first.step()
        second.step()
        return second

    assert_matches(script, zero(2), runs_on=">=0.15.3")


def test_a_request_that_the_config_makes_too_changes_nothing():
    assert_keeps_its_bits(clipped_by_hand, {**zero(2), "gradient_clipping": 0.1})


def test_one_rank_may_read_the_norm():
    def reads(model):
        if dist.get_rank() == 0:
            clip_grad_norm_(model.parameters(), math.inf)

    assert_keeps_its_bits(partial(clipped_by_hand, clip=reads), zero(2))


def test_endless_skips_name_the_parameter():
    assert_matches(spoilt_in_every_step, zero(2), refusal="that of body.bias was not")


def test_a_falling_loss_scale_and_a_run_of_bad_batches_are_no_endless_skips():
    def script(build):
        engine = build()
        for _ in range(0 if is_plain(engine) else 40):
            engine.backward(loss_of(engine(batch(engine, 0))) * math.inf)
            engine.step()
        return train(engine, 0)

    falling = {"enabled": True, "initial_scale_power": 44, "hysteresis": 1}
    assert_keeps_its_bits(script, {**zero(1), "fp16": falling}, 1, tolerance=HALF_TOLERANCE)
