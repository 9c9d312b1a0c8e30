"""Parameters without elements, and backward passes that an old engine did not run."""

import pytest
import torch
from zero_support import assert_matches, assert_no_bit_changes, assert_refused

from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, HALF_TOLERANCE, Net, engine_loop, zero
from ds_gradfix.verify.fixtures.deepspeed.stage3_modules import releasing
from ds_gradfix.verify.fixtures.deepspeed.zero_oddities import WithEmptyLayer, direct_loop

FP32_SUMS = {**BF16, **zero(1), "data_types": {"grad_accum_dtype": "fp32"}}
BEFORE_DIRECT_CALLS = "<0.18.3"


@pytest.mark.parametrize(
    ("config", "ranks", "tolerance"),
    [(zero(1, offload=True), 2, 1e-4), (FP32_SUMS, 1, HALF_TOLERANCE), (zero(3, offload=True), 2, 1e-4)],
    ids=["zero1_offload", "bf16_optimizer", "zero3_offload"],
)
def test_an_empty_layer(config, ranks, tolerance):
    assert_matches(config, ranks, model=WithEmptyLayer, micro_batches=2, tolerance=tolerance)


def test_an_empty_parameter_stays_trainable_and_is_in_the_checkpoint(tmp_path):
    def loop(engine, forwards):
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        engine_loop(engine, forwards)
        engine.save_checkpoint(tmp_path)
        assert engine.module.branches["empty"].weight.requires_grad
        assert get_fp32_state_dict_from_zero_checkpoint(tmp_path)["branches.empty.weight"].shape == (0, 4)

    assert_matches(zero(2), model=WithEmptyLayer, loop=loop, micro_batches=1, steps=1, runs_on=">=0.16.3")


def test_an_empty_parameter_beside_others_under_zero3():
    class Marked(Net):
        def __init__(self):
            super().__init__()
            self.head.marker = torch.nn.Parameter(torch.empty(0))

    assert_matches(releasing(), 2, model=Marked, micro_batches=1)


def test_an_empty_parameter_is_named_as_the_cause_under_round_robin():
    config = zero(2, round_robin_gradients=True)
    assert_refused(config, 1, "has no elements", "round_robin_gradients", model=WithEmptyLayer, runs_on="<0.19.6")


@pytest.mark.parametrize("config", [zero(1), zero(2, offload=True), zero(3)], ids=["zero1", "zero2_offload", "zero3"])
def test_a_direct_backward_on_an_old_engine(config):
    assert_matches(config, 2, loop=direct_loop, micro_batches=1, runs_on=f">=0.15.3,{BEFORE_DIRECT_CALLS}")


def test_a_direct_backward_that_would_need_dividing_is_refused():
    words = ("divided by the accumulation steps", "engine.backward(loss)")
    assert_refused(zero(1), 1, *words, loop=direct_loop, micro_batches=2, runs_on=BEFORE_DIRECT_CALLS)


def test_a_script_that_reduces_for_itself_keeps_its_bits():
    def loop(engine, forwards):
        forwards[0](engine).backward()
        engine.allreduce_gradients()
        engine.step()

    config = zero(1, contiguous_gradients=False)
    assert_no_bit_changes(config, 1, loop=loop, micro_batches=1, runs_on=BEFORE_DIRECT_CALLS)
