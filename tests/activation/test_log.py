"""The log says only what happened."""

import logging
import subprocess
import sys

import pytest
import torch.distributed as dist
from support import require, state_of
from toy_framework import patch, registry_of, times_ten, without

import ds_gradfix
from ds_gradfix.activation.announce import Announcer
from ds_gradfix.fixes import DEEPSPEED, TORCH
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import train
from ds_gradfix.verify.fixtures.deepspeed.half_precision import STATIC_SCALE
from ds_gradfix.verify.trial import on_ranks


def logged(work):
    """For a rank: the lines that it logs while it works, and its report."""

    def run(device):
        lines, handler, before = [], logging.Handler(), ds_gradfix.report()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("ds_gradfix").addHandler(handler)
        work(device)
        return lines, {name: more for name, n in ds_gradfix.report().items() if (more := n - before.get(name, 0))}

    return run


def test_a_framework_is_quiet_until_the_job_uses_it(toy, caplog):
    stock = toy.Engine.static
    Announcer(registry_of(patch(), times_ten(affected=">=2"))).follow_selection()
    assert not caplog.messages
    assert [toy.Engine.static(), toy.Engine.static()] == ["stock"] * 2
    (line,) = caplog.messages
    assert line.startswith("[ds_gradfix] applied: 1 of 2 patches for toy 1.5")
    assert toy.Engine.static is stock


def test_each_needed_patch_that_is_off_gets_a_line(toy, caplog):
    registry = registry_of(patch(), times_ten(requires=("plus-one",)), patch("unneeded", ">=2"))
    announcer = Announcer(registry)
    announcer.follow_selection()
    toy.Engine.static()
    without(registry, "plus-one", "unneeded")
    announcer.follow_selection()
    _, chosen, knock_on = caplog.messages
    assert "plus-one is NOT applied (disabled: listed under disable" in chosen
    assert "times-ten is NOT applied (disabled: needs plus-one" in knock_on


@pytest.mark.parametrize(("stage", "named"), [(2, "This config needs times-ten. "), (3, ""), ("auto", ""), ([], "")])
def test_the_first_line_names_the_faults_that_are_certain(toy, caplog, stage, named):
    registry = registry_of(patch(only_if="it rains"), times_ten(configs=({"zero_stage": (2,)},)))
    Announcer(registry).note_use(*registry.frameworks, {"zero_optimization": {"stage": stage}})
    assert caplog.messages[0].endswith(f"toy 1.5. {named}One that changes this job's results will say so.")


def test_a_real_config_is_judged_with_the_accumulation_that_deepspeed_derives():
    require(DEEPSPEED)
    if state_of("zero-fp32-sums").state is not ds_gradfix.State.APPLIED:
        pytest.skip("this release sums in fp32")
    config = {
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 2},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
    }
    script = f"import ds_gradfix, deepspeed; deepspeed.DeepSpeedConfig({config})"
    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True).stderr
    assert "This config needs " in log and "zero-fp32-sums" in log


def test_a_mended_job_names_the_patch_and_the_size_once():
    require(DEEPSPEED)
    if state_of("engine-fp16-loss-scale").state is not ds_gradfix.State.APPLIED:
        pytest.skip("this release applies the loss scale")
    (first, report), (second, _) = on_ranks(DEEPSPEED, logged(lambda device: train(device, STATIC_SCALE)), 2)
    said = [line for line in first if "applied: " not in line]
    assert said == ["[ds_gradfix] engine-fp16-loss-scale changes results: gradients were 128 times too small"]
    assert (report, second) == ({"engine-fp16-loss-scale": 12}, [])


def test_what_only_some_ranks_see_is_said_by_one_of_them():
    def work(device):
        for _ in range(2 * dist.get_rank()):
            patch().changed_results("it was halved", on_every_rank=False)

    lines, reports = zip(*on_ranks(TORCH, logged(work), 3))
    assert sorted(lines) == [[], [], ["[ds_gradfix] plus-one changes results: it was halved"]]
    assert reports == ({}, {"plus-one": 2}, {"plus-one": 4})
