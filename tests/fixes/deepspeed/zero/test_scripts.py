"""What scripts do to a ZeRO engine that a drawn job cannot express."""

import collections
import contextlib
import math
import time

import pytest
import torch
import torch.distributed as dist
from jobs import engines
from jobs.job import Config, Job, Model
from jobs.models import InjectedFailure
from jobs.script import Script
from jobs.strategies import release_is
from support import require
from torch import nn

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import RATE, start_engine, zero
from ds_gradfix.verify.fixtures.deepspeed.half_precision import FP32_SUMS, feed, one_weight
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import on_ranks


def run(work, ranks=1, releases=""):
    require(DEEPSPEED)
    if not release_is(releases):
        pytest.skip(f"needs deepspeed {releases}")
    return on_ranks(DEEPSPEED, work, ranks)


def acting(job, play, **options):
    """`play` takes the job's `Script` through one step, by hand. Returns how far that is off, on each rank."""

    def work(device):
        script = Script(job, folder=None)
        script.reference.start_from(engines.weights_of(script.engine))
        play(script)
        return script.reference.worst_miss(engines.weights_of(script.engine))[0]

    return run(work, job.config.ranks, **options)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_clearing_one_layer_keeps_the_others(stage, offload):
    def play(script):
        script.backward(script.loss(0))
        script.add_to_reference(0)
        script.engine.module.head.zero_grad()
        for total in script.reference.sums[-2:]:
            total.zero_()
        script.backward(script.loss(1))
        script.add_to_reference(1)
        script.engine.step()

    assert max(acting(Job(Config(stage, ranks=2, offload=offload)), play)) < 1


@pytest.mark.parametrize("ending", ["step", "destroy", "revert"])
def test_torch_is_left_as_it_was(ending):
    def work(device):
        script = Script(Job(), folder=None)
        script.backward(script.loss(0))
        watched = "grad" in vars(nn.Parameter)
        getattr(ds_gradfix if ending == "revert" else script.engine, ending)()
        return watched, "grad" in vars(nn.Parameter), "zero_grad" in vars(script.inner_optimizer)

    assert run(work) == [(True, False, False)]


def test_zero3_weights_can_be_gathered_after_a_dropped_pass():
    def play(script):
        import deepspeed

        script.backward(script.loss(-1))
        script.engine.zero_grad()
        with deepspeed.zero.GatheredParameters(list(script.engine.module.parameters())):
            assert script.engine.module.stem.weight.numel()
        script.train()

    assert max(acting(Job(Config(stage=3)), play)) < 1


def test_a_step_straight_after_a_clear_still_updates_as_on_stock():
    def play(script):
        script.backward(script.loss(0))
        script.add_to_reference(0)
        script.engine.zero_grad()
        script.engine.step()

    assert max(acting(Job(), play)) < 1


def test_loading_a_checkpoint_drops_the_pass_that_waits_for_its_step(tmp_path):
    def play(script):
        script.engine.save_checkpoint(tmp_path)
        script.backward(script.loss(1) * math.nan)
        script.engine.load_checkpoint(tmp_path)
        script.train()

    assert max(acting(Job(), play)) < 1


def test_one_zero1_rank_can_probe_the_bare_module_alone():
    def play(script):
        if dist.get_rank() == 0:
            script.engine.module(*script.batch(1)).backward()
            script.engine.module.zero_grad()
        script.train()

    assert max(acting(Job(Config(stage=1, ranks=2)), play)) < 1


@pytest.mark.parametrize(
    ("config", "lack"),
    [
        (Config(stage=0), ""),
        (Config(stage=0, ranks=2), "averaged over the ranks"),
        (Config(stage=0, micro_batches=2), "divided by the accumulation steps"),
    ],
)
def test_a_direct_pass_without_zero_is_refused_only_if_it_needs_the_engine(config, lack):
    job = Job(config, Model(returns="object"), loop="direct")
    with pytest.raises(RanksCrashed, match=f"Direct calls.*not {lack}") if lack else contextlib.nullcontext():
        assert max(acting(job, Script.train, releases=">=0.18.3")) < 1


def test_clearing_a_part_of_a_failed_pass_is_refused():
    def play(script):
        with contextlib.suppress(InjectedFailure):
            script.backward(script.loss(0, fails_after="a"))
        script.engine.module.head.zero_grad()
        script.train()

    with pytest.raises(RanksCrashed, match=r"left unfinished.*but not those of stem.weight.*engine.zero_grad"):
        acting(Job(), play)


@pytest.mark.parametrize(
    ("gradients", "weight", "skipped"), [((1, math.inf), -RATE, 1), ((0, 1), -RATE, 0)], ids=["not_finite", "zero"]
)
def test_fp32_sums_survive_a_norm_that_is_not_positive(gradients, weight, skipped):
    def work(device):
        engine = one_weight(device, FP32_SUMS)
        return float(feed(engine, gradients)), engine.skipped_steps

    assert run(work, releases=">=0.17.6,<0.18.5") == [(weight, skipped)]


def test_fp32_sums_follow_a_clear_between_micro_batches_as_the_wrapper_that_they_replace_does():
    def work(device):
        engine = one_weight(device, {**FP32_SUMS, "gradient_accumulation_steps": 2})
        feed(engine, [64])
        engine.zero_grad()
        return float(feed(engine, [2]))

    assert run(work, releases=">=0.17.6,<0.18.5") == [-RATE]


def test_a_slow_zero3_rank_is_waited_for_and_named_in_the_log(caplog, monkeypatch):
    def work(device):
        script = Script(Job(Config(stage=3, ranks=2)), folder=None)
        for _ in range(3):
            script.train()
        monkeypatch.setenv("DS_GRADFIX_TIMEOUT", "0.1")
        # Long enough for the slow rank's thread to look at the store.
        script.engine.module.stem.register_forward_hook(lambda *_: time.sleep(1.5 * dist.get_rank()))
        script.job = script.job.with_model(route="b")
        script.train()
        return [record.message for record in caplog.records if "has waited" in record.message]

    waiting, slow = run(work, 2, releases=">=0.15.3")
    assert "for rank 1 to run branches.b" in waiting[0] and not slow


def test_the_first_pass_exchanges_a_few_numbers_for_each_tensor():
    def work(device):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(200)))
        engine, sizes, all_reduce = start_engine(model, zero(2)), collections.Counter(), dist.all_reduce

        def counting(tensor, *args, **kwargs):
            sizes[tensor.dtype] += tensor.numel()
            return all_reduce(tensor, *args, **kwargs)

        dist.all_reduce = counting
        engine.backward(engine(torch.ones(2)).sum())
        return sizes[torch.int64]

    assert all(200 <= numbers <= 4 * 200 for numbers in run(work, 2))
