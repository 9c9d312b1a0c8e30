"""Lightning's real Trainer on DeepSpeed, against plain PyTorch. A subclass of its strategy allows the CPU."""

import functools
import logging

import pytest
from support import forked, require

import ds_gradfix
from ds_gradfix.activation import REGISTRY
from ds_gradfix.fixes import DEEPSPEED, LIGHTNING
from ds_gradfix.registry.recognise import Code, recognise
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.lightning.accumulation import LightningJob, train
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin, on_ranks

pytestmark = pytest.mark.slow
PATCH = "lightning-accumulation"
WITHOUT = Plugin(disable=(PATCH,))
JOB = LightningJob("lightning.pytorch")


@pytest.fixture(autouse=True)
def _frameworks():
    require(DEEPSPEED)
    require(LIGHTNING)


def run(job, plugin):
    """Rank 0's comparison, and its log."""

    def work(device):
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("ds_gradfix").addHandler(handler)
        return compare(train(job, device)), "\n".join(lines)

    return on_ranks(LIGHTNING, work, 2, plugin)[0]


@pytest.mark.parametrize("stage", [0, 2, 3])  # the fixture has ZeRO-1
def test_the_flag_alone_mends_epochs_that_end_inside_a_step(stage):
    result, log = run(JOB._replace(stage=stage, accumulation=4, batches=6, epochs=2, flag=True), STOCK)
    assert result.error < 1e-4
    assert f"{PATCH} changes results: gradients were 4 times too small" in log
    assert "patches for lightning" in log


def test_without_the_patch_a_quarter_of_the_gradient_is_applied():
    assert run(JOB._replace(accumulation=4), WITHOUT)[0].error == pytest.approx(0.75, abs=1e-4)


def wrap_backward(trainer, change):
    plugin = trainer.strategy.precision_plugin

    class Mended(type(plugin)):
        def backward(self, loss, *args, **kwargs):
            change(super().backward, loss, *args, **kwargs)

    plugin.__class__ = Mended


def multiplies(backward, loss, *args, **kwargs):
    backward(loss * JOB.accumulation, *args, **kwargs)


def tells_deepspeed(backward, loss, *args, **kwargs):
    backward(loss, *args, scale_wrt_gas=False, **kwargs)


@pytest.mark.parametrize("change", [tells_deepspeed, multiplies, None])
def test_a_job_that_was_right_keeps_its_bits(change):
    job = (
        JOB._replace(adapt=functools.partial(wrap_backward, change=change)) if change else JOB._replace(accumulation=1)
    )
    (patched, log), (unpatched, _) = run(job, PATCHED), run(job, WITHOUT)
    assert (patched.error < 1e-4, patched.digest) == (True, unpatched.digest)
    assert f"{PATCH} changes results" not in log


def test_a_backward_of_the_scripts_own_that_mends_nothing_is_mended():
    passes_on = functools.partial(wrap_backward, change=lambda backward, *args, **kwargs: backward(*args, **kwargs))
    assert run(JOB._replace(adapt=passes_on), PATCHED)[0].error < 1e-4


def test_lightning_counts_the_short_step():
    trainers = []

    def work(device):
        train(JOB._replace(batches=3, epochs=2, adapt=trainers.append), device)
        return trainers[0].global_step, trainers[0].strategy.model.global_steps

    assert on_ranks(LIGHTNING, work, 1) == [(4, 4)]


def test_a_release_that_attempts_a_fix_is_left_alone():
    from lightning.pytorch.plugins import DeepSpeedPrecision

    def tells(self, tensor, model, optimizer, *args, **kwargs):
        model.trainer.model.backward(tensor, *args, scale_wrt_gas=False, **kwargs)

    def undoes(self, tensor, model, optimizer, *args, **kwargs):
        model.trainer.model.backward(tensor * model.trainer.accumulate_grad_batches, *args, **kwargs)

    def work(device):
        ds_gradfix.revert()
        verdicts = []
        for backward in (tells, undoes):
            DeepSpeedPrecision.backward = forked(backward, "lightning")
            verdicts.append(recognise(REGISTRY.patches(LIGHTNING)[0]).code)
        return verdicts

    assert on_ranks(LIGHTNING, work, 1) == [[Code.FIXED, Code.UNKNOWN]]
