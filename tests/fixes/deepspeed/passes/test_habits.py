"""Clears inside a step: those that a script always makes, and those that it means."""

import torch.distributed as dist
from scripted import assert_keeps_its_bits, assert_matches

from ds_gradfix.verify.fixtures.deepspeed.both_ways import is_plain, run_pass, train
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import zero


def clearing_after(micro_batches, count, on_engine_only=False, ranks=(0, 1)):
    def script(build):
        engine = build(accumulation=2)
        for number in range(count):
            train(engine, number)
            if number in micro_batches and dist.get_rank() in ranks and not (on_engine_only and is_plain(engine)):
                engine.zero_grad()
        return engine

    return script


def test_a_loop_that_always_clears_relies_on_that_doing_nothing():
    assert_keeps_its_bits(clearing_after(range(6), 6, on_engine_only=True), zero(2))


def test_so_does_one_that_clears_before_each_update():
    def script(build):
        engine = build(accumulation=2)
        for number in range(6):
            run_pass(engine, number)
            if number % 2 and not is_plain(engine):
                engine.zero_grad()
            engine.step()
        return engine

    assert_keeps_its_bits(script, zero(2))


def test_a_first_clear_that_turns_out_to_be_no_habit_is_named():
    assert_matches(clearing_after({0}, 4), zero(2), refusal="the first time, and not the second")


def test_a_first_clear_that_reaches_every_gradient_needs_no_judging():
    assert_keeps_its_bits(clearing_after({0}, 4), zero(1))


def test_a_count_that_has_left_the_engines_is_named():
    assert_matches(clearing_after(range(2, 30, 2), 30), zero(2), refusal="in 10 steps in a row")


def test_a_drop_on_one_rank_alone_is_named():
    assert_matches(clearing_after({2}, 6, ranks=[0]), zero(2), refusal="and rank 1 did not")


def test_a_loop_whose_count_starts_again_with_each_epoch_goes_on_as_before():
    def script(build):
        engine = build(accumulation=2)
        for _ in range(2):
            for number in range(5):
                train(engine, number)
                if (number % 2 or number == 4) and not is_plain(engine):
                    engine.module.zero_grad()
        return engine

    assert_keeps_its_bits(script, zero(2))
