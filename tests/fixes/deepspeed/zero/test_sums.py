"""What ZeRO adds up between two steps: every gradient of this step, and nothing from the one before."""

import math

import pytest
import torch
from zero_support import any_route, assert_matches, assert_refused, two_groups

from ds_gradfix.verify.fixtures.deepspeed.data_parallel import (
    HALF_TOLERANCE,
    RATE,
    engine_loop,
    many_backwards_loop,
    trainer_loop,
    zero,
)
from ds_gradfix.verify.fixtures.deepspeed.zero import BY_HAND

CONFIGS = {
    f"zero{stage}{'_offload' * offload}": zero(stage, offload) for stage in (1, 2, 3) for offload in (False, True)
}


def forwards_first_loop(engine, forwards):
    for loss in [forward(engine) / len(forwards) for forward in forwards]:
        engine.backward(loss)
    engine.step()


LOOPS = {
    "engine": (engine_loop, {}),
    "many_backwards": (many_backwards_loop, BY_HAND),
    "forwards_first": (forwards_first_loop, BY_HAND),
    "boundary_by_hand": (trainer_loop, BY_HAND),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("config", CONFIGS)
def test_micro_batches_that_use_different_parameters(config, loop):
    loop, accumulation = LOOPS[loop]
    assert_matches(
        {**CONFIGS[config], **accumulation}, loop=loop, route=any_route, optimizer=two_groups, tolerance=1e-3
    )


@pytest.mark.parametrize("config", CONFIGS)
def test_the_clipping_norm_counts_the_same_gradients(config):
    config = {**CONFIGS[config], **BY_HAND, "gradient_clipping": 0.2}
    assert_matches(config, loop=many_backwards_loop, route=any_route, optimizer=two_groups, tolerance=1e-3)


@pytest.mark.parametrize("config", ["zero2_offload", "zero3_offload"])
def test_unmanaged_accumulation(config):
    def loop(engine, forwards):
        for forward in forwards:
            engine.backward(forward(engine))
        engine.step()

    config = {**CONFIGS[config], "managed_gradient_accumulation": False}
    assert_matches(config, loop=loop, route=any_route, runs_on=">=0.19.5")


@pytest.mark.parametrize("owner", ["engine", "optimizer"])
@pytest.mark.parametrize("config", ["zero2", "zero2_offload"])
def test_zero_grad_still_discards_a_bad_batch(config, owner):
    """These releases discard it by accident, and scripts may rely on that."""

    def loop(engine, forwards):
        engine.backward(forwards[0](engine) * math.nan)
        (engine if owner == "engine" else engine.optimizer).zero_grad()
        many_backwards_loop(engine, forwards)

    assert_matches({**CONFIGS[config], **BY_HAND}, loop=loop, route=any_route, runs_on=">=0.17.6,<0.20.2")


@pytest.mark.parametrize("sums", ["fp16", "fp32"])
@pytest.mark.parametrize("config", ["zero2", "zero2_offload", "zero3", "zero3_offload"])
def test_an_overflow_leaves_nothing_behind(config, sums):
    def loop(engine, forwards):
        skipped = engine.skipped_steps
        engine_loop(engine, [lambda call, forward=forward: forward(call) * math.inf for forward in forwards[::-1]])
        assert engine.skipped_steps == skipped + 1
        engine_loop(engine, forwards)

    precision = {"fp16": {"enabled": True, "initial_scale_power": 6}, "data_types": {"grad_accum_dtype": sums}}
    assert_matches({**CONFIGS[config], **precision}, loop=loop, route=any_route, tolerance=HALF_TOLERANCE)


class Muon(torch.optim.SGD):
    """A stand-in. DeepSpeed, too, tells Muon by the name of the class."""


def test_muon_is_refused_a_second_backward_call():
    words = ("backward was called again before step", "set_gradient_accumulation_boundary")
    options = {"loop": many_backwards_loop, "optimizer": lambda parameters: Muon(parameters, lr=RATE)}
    assert_refused({**zero(2), **BY_HAND}, 1, *words, runs_on=">=0.17.6,<0.20.2", **options)
