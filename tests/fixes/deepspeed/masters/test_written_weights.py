"""Weights that a script writes or thaws after `initialize`, under each wrapper and in each way."""

import functools

import pytest
import torch
from support import assert_right, require

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, RATE, start_engine, weights_of, zero
from ds_gradfix.verify.fixtures.deepspeed.half_precision import FP16_ON_CPU, FP32_SUMS, STATIC_SCALE, fused_sgd
from ds_gradfix.verify.fixtures.deepspeed.resuming import ZERO3, Ramps, shared_folder
from ds_gradfix.verify.fixtures.deepspeed.written_weights import clamp_data, load_others, thawed, written
from ds_gradfix.verify.trial import STOCK, on_ranks

WRAPPERS = {
    "fp16": STATIC_SCALE,
    "bf16_optimizer": FP32_SUMS,
    "zero1": zero(1, round_robin_gradients=True),
    "zero2_offload": {**BF16, **zero(2, offload=True)},
}


@pytest.fixture(autouse=True)
def _deepspeed():
    require(DEEPSPEED)


def assert_runs(run, ranks=2, **options):
    return assert_right(DEEPSPEED, Fixture("variation", "", run, ranks, runs_on_cpu=FP16_ON_CPU, **options))


def replace_data(model):
    model.first.data = torch.full_like(model.first, 3)


def one_element(model):
    with torch.no_grad():
        model.second[5] = 7


def gathered(write):
    def write_gathered(model):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            write(model)

    return write_gathered


@pytest.mark.parametrize("name", WRAPPERS)
def test_each_way_of_writing_early_and_late(name):
    def run(device):
        ways = (load_others, clamp_data, replace_data, one_element)
        return [row for way in ways for before in ({0}, {3}) for row in written(device, WRAPPERS[name], way, before)]

    assert_runs(run)


@pytest.mark.parametrize("config", [{**BF16, **ZERO3}, zero(3, offload=True)], ids=["bf16", "offload"])
def test_gathered_weights(config):
    assert_runs(functools.partial(written, config=config, write=gathered(clamp_data), before={0, 3}))


def test_a_weight_that_zero3_keeps_gathered():
    def run(device):
        engine = start_engine(Ramps(0), {**BF16, **zero(3)})
        for _ in range(2):
            engine.backward(engine(2.0))
            engine.step()
            one_element(engine.module)
        engine.backward(engine(2.0))
        engine.step()
        return [("written element", weights_of(engine)[1][5], torch.tensor(7 - RATE * 2))]

    assert_runs(run)


def test_the_fused_wrapper():
    def run(device):
        engine = start_engine(Ramps(0), STATIC_SCALE, fused_sgd)
        clamp_data(engine.module)
        engine.backward(engine(2.0))
        engine.step()
        return [("first", engine.module.first, torch.arange(8.0).clamp(-1, 4) - RATE * 2)]

    assert_runs(run, 1)


def test_a_convolution_in_channels_last():
    def run(device):
        import deepspeed

        deepspeed.DeepSpeedEngine._broadcast_model = lambda engine: None  # some releases cannot send this format
        engine = start_engine(torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last), STATIC_SCALE)
        wanted = torch.arange(16.0).view(2, 2, 2, 2)
        engine.module.weight.data.copy_(wanted)
        engine.backward(engine.module.weight.float().sum())
        engine.step()
        return [("weight", engine.module.weight, wanted - RATE)]

    assert_runs(run, 1)


def test_one_element_through_data_in_every_step():
    def run(device):
        engine, rows = start_engine(torch.nn.Linear(1000, 1, bias=False), zero(1)), []
        for step in range(5):
            engine.module.weight.data[0, 1] = 0
            engine.backward(engine(torch.ones(1000)).sum())
            engine.step()
            rows.append((f"step {step}", engine.module.weight[0, 1].clone(), torch.tensor(-RATE)))
        return rows

    assert_runs(run, 1)


@pytest.mark.parametrize("config", [{**BF16, **zero(2)}, {**BF16, **ZERO3}], ids=["zero2", "zero3"])
def test_what_was_written_before_a_save_and_any_step_is_resumed(config):
    def run(device):
        first, second = start_engine(Ramps(0), config), start_engine(Ramps(4), config)
        gathered(load_others)(first.module)
        with shared_folder() as folder:
            first.save_checkpoint(folder)
            second.load_checkpoint(folder)
        second.backward(second(2.0))
        second.step()
        return list(zip("ab", weights_of(second), Ramps(16 - RATE * 2).parameters()))

    assert_runs(run)


def take_a_step(engine):
    engine.backward(engine(2.0))
    engine.step()


def resumed_after_a_write(device, before_save=id, after_load=id, wanted=16):
    first, second = (start_engine(Ramps(offset), {**BF16, **zero(2)}) for offset in (0, 4))
    take_a_step(first)
    load_others(first.module)
    before_save(first)
    with shared_folder() as folder:
        first.save_checkpoint(folder)
        second.load_checkpoint(folder)
    after_load(second)
    take_a_step(second)
    return list(zip("ab", weights_of(second), Ramps(wanted - RATE * 2).parameters()))


def refresh(engine):
    engine.optimizer.refresh_fp32_params()


def test_a_checkpoint_that_holds_two_models_is_refused_when_training_resumes():
    verdict = assert_runs(
        resumed_after_a_write, refusal="the checkpoint holds other values for "
    )  # each rank names its own
    assert verdict.result == "refused" and "refresh_fp32_params" in verdict.detail


@pytest.mark.parametrize("when", ["before_save", "after_load"])
def test_a_refresh_says_to_resume_from_the_written_weights(when):
    assert_runs(functools.partial(resumed_after_a_write, **{when: refresh}))


def test_ranks_that_write_different_weights_are_refused():
    def run(device):
        engine = start_engine(Ramps(0), {**BF16, **zero(2)})
        if torch.distributed.get_rank() == 1:
            load_others(engine.module)
        take_a_step(engine)
        return [("first", engine.module.first, torch.zeros(8))]

    assert assert_runs(run, refusal="the data-parallel ranks now hold different").result == "refused"


def swap_two_rows(weight):
    weight[[3, 700]] = weight[[700, 3]]


@pytest.mark.parametrize("write", [swap_two_rows, torch.Tensor.neg_, lambda weight: weight[511].zero_()])
def test_a_write_late_in_a_job_is_seen_whatever_it_leaves_alike(write):
    def run(device):
        torch.manual_seed(0)
        engine = start_engine(torch.nn.Embedding(1024, 16), {**BF16, **zero(1)})
        for step in range(6):
            if step == 5:
                write(engine.module.weight.data)
            wanted = engine.module.weight.detach().clone()
            engine.backward(engine(torch.arange(2)).sum() * 0)
            engine.step()
        return [("weight", engine.module.weight, wanted)]

    assert_runs(run)


@pytest.mark.parametrize("config", [{**BF16, **zero(2)}, {**BF16, **ZERO3}], ids=["zero2", "zero3"])
def test_scripts_that_were_right_keep_every_bit_of_the_master_copy(config):
    def swap_and_restore(model):
        kept = {name: value.clone() for name, value in model.state_dict().items()}
        load_others(model)
        model.load_state_dict(kept)

    def work(device):
        from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

        engine = start_engine(Ramps(0), config)
        for step in range(4):
            if step == 2:
                safe_set_full_fp32_param(engine.module.first, torch.full((8,), 1 / 3))
            gathered(swap_and_restore)(engine.module)
            engine.backward(engine(1e-3))
            engine.step()
        masters = [safe_get_full_fp32_param(param).tolist() for param in engine.module.parameters()]
        return masters, "engine-written-weights" in ds_gradfix.report()

    assert on_ranks(DEEPSPEED, work, 2) == on_ranks(DEEPSPEED, work, 2, STOCK)


@pytest.mark.parametrize("config", [zero(2), ZERO3, FP32_SUMS], ids=["zero2", "zero3", "bf16_optimizer"])
def test_a_thawed_weight_is_refused(config):
    verdict = assert_runs(functools.partial(thawed, config=config), 1, refusal="second got a gradient")
    assert verdict.result == "refused"


@pytest.mark.parametrize("config", [{}, STATIC_SCALE], ids=["fp32", "fp16"])
def test_a_thawed_weight_trains_where_the_optimizer_kept_it(config):
    assert_runs(functools.partial(thawed, config=config), 1, refusal="second got a gradient" if config else "")


def test_the_way_out_of_the_refusal_works():
    def run(device):
        engine = start_engine(Ramps(0), zero(2))
        for trains in (False, True):
            engine.module.second.requires_grad = trains
            engine.backward(engine(2.0))
            engine.step()
        return [("second", engine.module.second, Ramps(-RATE * 2).second)]

    assert_runs(run, 1)
