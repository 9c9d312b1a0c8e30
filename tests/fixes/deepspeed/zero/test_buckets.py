"""ZeRO-1/2 ranks that differ in which parameters get a gradient, in what order and how often."""

import collections
import functools

import pytest
import torch
from support import assert_right, require, state_of
from zero_support import (
    FOUR_BRANCHES,
    any_route,
    any_shared_route,
    assert_matches,
    assert_names_a_rank_without,
    assert_no_bit_changes,
    assert_refused,
    fixture_for,
    two_groups,
)

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, HALF_TOLERANCE, Net, engine_loop, train, zero
from ds_gradfix.verify.fixtures.deepspeed.zero import Checkpointed
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin, on_ranks

CONFIGS = {
    "zero1": zero(1),
    "zero1_overlap_offload": zero(1, offload=True, overlap_comm=True),
    "zero2_overlap": zero(2, overlap_comm=True, reduce_bucket_size=50),
    "zero2_offload_clipped": {**zero(2, offload=True), "gradient_clipping": 0.1},
    "zero2_weights_exceed_bucket": zero(2, reduce_bucket_size=10, use_multi_rank_bucket_allreduce=False),
    "zero2_not_contiguous": zero(2, contiguous_gradients=False, round_robin_gradients=True),
}
CHECKPOINTED = functools.partial(Checkpointed, "abcd")


@pytest.mark.parametrize("config", CONFIGS)
def test_any_routes_on_three_ranks(config):
    assert_matches(CONFIGS[config], 3, route=any_route, optimizer=two_groups, micro_batches=2)


def test_any_routes_in_bf16():
    assert_matches({**zero(2), **BF16}, 2, route=any_route, tolerance=HALF_TOLERANCE)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("number", [0, 1], ids=["early", "at_boundary"])
def test_a_branch_that_one_rank_first_uses_in_a_later_step(stage, number):
    assert_matches(zero(stage), 2, route=lambda batch: "ab" if batch == (1, 1, number) else "a", micro_batches=2)


def test_a_single_rank_with_overlap_keeps_an_early_gradient():
    assert_matches(zero(1, offload=True, overlap_comm=True), route=lambda batch: "a" if batch.number else "ab")


class SometimesNoParameter(Net):
    def forward(self, x, target, route):
        return super().forward(x, target, route) if route else x.requires_grad_().sum()


@pytest.mark.parametrize("stage", [1, 2])
def test_a_rank_whose_loss_reaches_no_parameter(stage):
    assert_matches(zero(stage), 2, model=SometimesNoParameter, route=lambda batch: "ab" * batch.rank, micro_batches=2)


class FreezesWhatItSkips(Net):
    def loss(self, call, x, target, route):
        for name, branch in self.branches.items():
            branch.requires_grad_(name in route)
        return call(x, target, route)


def test_ranks_that_freeze_different_parameters():
    assert_matches(zero(2), 2, model=functools.partial(FreezesWhatItSkips, "abcd"), route=any_route)


@pytest.mark.parametrize("route", ["cadb", "ca"], ids=["all_used", "some_never_used"])
@pytest.mark.parametrize("config", [zero(1), zero(2, overlap_comm=True)], ids=["zero1", "zero2"])
def test_no_bit_changes_on_three_ranks(config, route):
    config = {"zero_optimization": {**config["zero_optimization"], "reduce_bucket_size": 50}}
    micro_batches = 1 if stock_drops_micro_batches() else 2
    assert_no_bit_changes(config, 3, route=lambda batch: route, micro_batches=micro_batches, optimizer=two_groups)


def test_no_bit_changes_on_two_ranks_that_vary_alike():
    assert_no_bit_changes(zero(2), 2, route=any_shared_route, micro_batches=1)


def stock_drops_micro_batches():
    require(DEEPSPEED)
    return state_of("zero-accumulation").state is not ds_gradfix.State.NOT_NEEDED


def collectives_by_step(config, device):
    counts = []

    def counting_loop(engine, forwards):
        with torch.profiler.profile(record_shapes=True) as profile:
            engine_loop(engine, forwards)
        events = [event for event in profile.events() if event.name.startswith("gloo:")]
        counts.append(collections.Counter((event.name, str(event.input_shapes)) for event in events))

    train(device, config, loop=counting_loop, micro_batches=2)
    return counts


@pytest.mark.parametrize("stage", [1, 2])
def test_after_the_first_step_the_collectives_are_those_of_stock_and_one_number(stage):
    require(DEEPSPEED)
    work = functools.partial(collectives_by_step, zero(stage))
    stock, patched = (on_ranks(DEEPSPEED, work, 2, plugin)[0] for plugin in (STOCK, PATCHED))
    has_anyone_written_weights = collections.Counter({("gloo:all_reduce", "[[]]"): 1})
    assert stock[1] and patched[1:] == [step + has_anyone_written_weights for step in stock[1:]]


@pytest.mark.parametrize("config", ["zero1_overlap_offload", "zero2_overlap", "zero2_offload_clipped"])
def test_a_parameter_in_three_checkpoints_on_some_ranks(config):
    assert_matches(CONFIGS[config], 2, model=CHECKPOINTED, route=lambda batch: "abaca" if batch.rank else "ba")


@pytest.mark.parametrize("offload", [False, True])
def test_a_parameter_in_two_checkpoints_without_accumulation(offload):
    assert_matches(zero(2, offload), model=CHECKPOINTED, route=lambda batch: "aba", micro_batches=1)


def test_a_parameter_that_starts_to_repeat_later_is_named():
    words = ("second gradient", "branches.a.", "use_reentrant=False")
    assert_refused(zero(2), 1, *words, model=CHECKPOINTED, route=lambda batch: "aba" if batch.step else "ab")


def test_a_rank_without_the_plugin_is_named():
    assert_names_a_rank_without(zero(2))


def test_a_rank_without_one_patch_is_named():
    switch_off = functools.partial(ds_gradfix.apply, disable=["zero-gradient-twice"])
    assert_names_a_rank_without(zero(2), switch_off, match="rank 1.*zero-gradient-twice|zero-gradient-twice.*rank")


@pytest.mark.parametrize(
    ("route", "is_logged"),
    [
        (lambda batch: "ab" if batch.rank else "ba", True),
        (lambda batch: "a" if (batch.rank, batch.step) == (1, 2) else "ab", True),
        (any_shared_route, False),
    ],
    ids=["from the start", "later", "never"],
)
def test_the_log_says_whether_the_ranks_differ(route, is_logged):
    def work(device):
        train(device, zero(2), model=FOUR_BRANCHES, route=route, micro_batches=1)
        return "zero-bucket-order" in ds_gradfix.report()

    require(DEEPSPEED)
    assert any(on_ranks(DEEPSPEED, work, 2)) == is_logged


def test_the_patches_can_come_after_initialize():
    def late_loop(engine, forwards):
        ds_gradfix.apply()
        engine_loop(engine, forwards)

    def work(device):
        return train(device, zero(2), model=FOUR_BRANCHES, route=any_route, loop=late_loop, micro_batches=1)

    require(DEEPSPEED)
    assert max(on_ranks(DEEPSPEED, lambda device: compare(work(device)).error, 2, STOCK)) < 1e-4


def test_clearing_a_pass_that_the_engine_overlooked():
    def loop(engine, forwards):
        engine._running_engine_backward = True  # as on releases that overlook a pass which the engine did not start
        forwards[0](engine.module).backward()
        engine._running_engine_backward = False
        engine.module.zero_grad()
        engine_loop(engine, forwards)

    assert_matches(zero(2, offload=True), loop=loop, micro_batches=1, runs_on=">=0.16.5")


def test_zero3_names_a_parameter_that_is_twice_in_a_bucket():
    fixture = fixture_for(zero(3), 1, model=CHECKPOINTED, route=lambda batch: "aba", refusal="got two gradients")
    verdict = assert_right(DEEPSPEED, fixture, Plugin(disable=("zero-stage3-repeated-gradient",)))
    assert verdict.result == "refused"
    assert all(words in verdict.detail for words in ("branches.a.weight", "use_reentrant=False"))


def test_zero3_adds_the_gradients_of_a_parameter_that_is_in_two_buckets():
    assert_matches(zero(3, reduce_bucket_size=20), model=CHECKPOINTED, route=lambda batch: "aba")
