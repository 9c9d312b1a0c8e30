"""Parameters that no loss reaches, under optimizers that would move them."""

from functools import partial

import pytest
import torch
from scripted import assert_keeps_its_bits, assert_matches
from torch import nn

from ds_gradfix.verify.fixtures.deepspeed.both_ways import Layers, is_plain, run_pass, train
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, zero
from ds_gradfix.verify.fixtures.deepspeed.scripts import added_group, skip_the_body, unreached

ADAMW = partial(torch.optim.AdamW, lr=0.1, weight_decay=0.5)
CONFIGS = {
    "plain": {},
    "zero1": zero(1),
    "zero2_offload": zero(2, offload=True),
    "zero3": zero(3, sub_group_size=30),
    "zero3_offload": zero(3, offload=True),
}


def frozen_in_mid_run(build):
    engine = train(build(optimizer=ADAMW), 0, 1)
    engine.module.body.requires_grad_(False)
    return train(engine, 2, 3)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("script", [unreached, frozen_in_mid_run])
def test_weights_and_moments_rest(script, config):
    assert_matches(script, config, tolerance=1e-3)


def test_without_zero_adams_count_rests_too():
    assert_matches(partial(unreached, optimizer=ADAMW), {}, tolerance=1e-3)


@pytest.mark.parametrize("config", [{}, zero(2)], ids=["plain", "zero2"])
def test_a_gradient_of_zeros_is_a_gradient(config):
    def with_a_zero_gate(build):
        engine = build(optimizer=ADAMW)
        run_pass(engine, 0, lambda body, hidden: hidden + 0 * body(hidden))
        engine.step()
        return engine

    assert_keeps_its_bits(with_a_zero_gate, config, tolerance=1e-3)


def test_an_idle_layer_without_decay_keeps_every_bit():
    def idle(build):
        engine = build(optimizer=partial(torch.optim.Adam, lr=0.1))
        for number in range(3):
            run_pass(engine, number, skip_the_body)
            engine.step()
        return engine

    assert_keeps_its_bits(idle, zero(2), tolerance=1e-3)


def test_a_gradient_that_the_script_sets_counts():
    def sets_one(build):
        from deepspeed.utils import safe_set_full_grad

        engine = build(optimizer=ADAMW)
        run_pass(engine, 0, skip_the_body)
        for param in engine.module.body.parameters():
            ones = torch.ones_like(param)
            setattr(param, "grad", ones) if is_plain(engine) else safe_set_full_grad(param, ones)
        engine.step()
        return engine

    assert_matches(sets_one, zero(2), tolerance=1e-3, runs_on=">=0.15.3")


def test_a_step_that_is_cleared_whole_is_not_counted():
    def regrets(build):
        engine = train(build(optimizer=ADAMW), 0)
        run_pass(engine, 1)
        engine.zero_grad()
        engine.step()
        return train(engine, 2)

    assert_matches(regrets, zero(2), tolerance=1e-3)


def test_a_group_that_is_added_in_plain_bf16_is_stepped_and_cleared():
    assert_matches(lambda build: train(added_group(build), 1), BF16, 1, tolerance=0.06, runs_on=">=0.17.6")


def test_a_weight_that_is_thawed_under_muon_is_refused():
    def thaws(build):
        import deepspeed

        model = Layers()
        model.body.requires_grad_(False)
        config = {"train_micro_batch_size_per_gpu": 3, "optimizer": {"type": "Muon", "params": {"torch_adam": True}}}
        engine = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config={**config, **zero(1, reduce_scatter=False)}
        )[0]
        nn.Module.requires_grad_(model.body, True)
        return train(engine, 0)

    assert_matches(thaws, {}, 1, runs_on=">=0.17.6", refusal="would never be updated")
