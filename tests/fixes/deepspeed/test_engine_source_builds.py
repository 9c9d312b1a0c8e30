"""A build that holds an upstream fix, but calls itself by an affected release's number, is left alone."""

import functools
import sys

import pytest
from support import forked, require, state_of

from ds_gradfix import State, activation
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.discovery import discover
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import fixtures_of
from ds_gradfix.verify.trial import STOCK, on_ranks

pytestmark = pytest.mark.slow
PATCHES = {patch.id: patch for patch in discover(DEEPSPEED) if patch.id.startswith(("engine-", "pipeline-"))}
FIXTURES = {fixture.name: fixture for fixture in fixtures_of(DEEPSPEED)}


@pytest.fixture(autouse=True)
def deepspeed():
    require(DEEPSPEED)


def before_and_after(patch, fixture, build):
    """The fixture on the build with every other patch that it needs, then with this one too, and the patch's state."""
    if obstacle := fixture.obstacle(DEEPSPEED):
        pytest.skip(obstacle)

    def work(device):
        build()
        activation.apply(disable=(patch.id,))
        before = compare(fixture.run(device))
        activation.apply(disable=())
        return before, compare(fixture.run(device)), state_of(patch.id).state

    before, after, state = on_ranks(DEEPSPEED, work, fixture.ranks, STOCK)[0]
    assert before.error <= fixture.tolerance, "the build does not hold the fix"
    assert after.digest == before.digest
    return state


@pytest.mark.parametrize("patch", [p for p in PATCHES.values() if p.fixed_in], ids=lambda patch: patch.id)
def test_fixed_code_under_an_affected_number(patch):
    if not may_hold(f">={patch.fixed_in}", installed_version(DEEPSPEED)):
        pytest.skip("the installed release does not hold the fix")
    number = patch.affected.split(",")[0].lstrip(">=") if patch.affected[0] in ">=" else "0.15.0"
    if may_hold(patch.affected, "0.20.3"):  # a patch that it requires may be needless under an old number
        number = "0.20.3"
    fixture = next(fixture for fixture in FIXTURES.values() if fixture.proves == patch.id)

    def renumber():
        sys.modules["deepspeed"].__version__ = f"{number}+0123abc"

    assert before_and_after(patch, fixture, renumber) is State.NOT_NEEDED


# Upstream has released no fix for the rest. These stand-ins mend the installed code as a fork might.


def scale_the_fp16_loss():
    from deepspeed.runtime.engine import DeepSpeedEngine

    stock = DeepSpeedEngine.backward

    @functools.wraps(stock)
    def backward(self, loss, **options):
        return stock(self, loss.float() * self.optimizer.loss_scale if self.fp16_enabled() else loss, **options)

    DeepSpeedEngine.backward = backward


def run_the_prologue_in_backward():
    from deepspeed.runtime.engine import DeepSpeedEngine

    stock = DeepSpeedEngine.backward

    @functools.wraps(stock)
    def backward(self, loss, **options):
        self._backward_prologue()
        return stock(self, loss, **options)

    DeepSpeedEngine.backward = forked(backward, "deepspeed")


def take_no_first_step():
    from deepspeed.runtime.fp16 import fused_optimizer, unfused_optimizer

    for kind in (fused_optimizer.FP16_Optimizer, unfused_optimizer.FP16_UnfusedOptimizer):
        kind.initialize_optimizer_states = forked(lambda self: None, "deepspeed")


def unscale_by_the_old_scale():
    from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    def mend(kind):
        stock_step = kind.step

        @functools.wraps(stock_step)
        def step(self):
            self._update_scale = lambda overflow: None
            stock_step(self)
            del self._update_scale
            self._update_scale(self.overflow)

        kind.step = step

    mend(FP16_UnfusedOptimizer)
    mend(DeepSpeedZeroOptimizer)


def divide_at_the_parameters():
    from deepspeed.runtime.engine import DeepSpeedEngine

    stock = DeepSpeedEngine.__init__

    @functools.wraps(stock)
    def initialize(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        for parameter in self.module.parameters():
            parameter.register_hook(lambda grad: grad / self.gradient_accumulation_steps())

    DeepSpeedEngine.__init__ = initialize
    DeepSpeedEngine._backward_prologue_per_tensor = lambda self, grad: grad


@pytest.mark.parametrize(
    ("patch_id", "fixture", "build", "state"),
    [
        ("engine-fp16-loss-scale", "fp16_static_scale", scale_the_fp16_loss, State.APPLIED),
        ("engine-backward-prologue", "bf16_sums_bare_module", run_the_prologue_in_backward, State.NOT_NEEDED),
        ("engine-fp16-first-step", "fp16_adam", take_no_first_step, State.NOT_NEEDED),
        ("engine-fp16-scale-growth", "fp16_growing_scale", unscale_by_the_old_scale, State.APPLIED),
        ("engine-zero-scale-growth", "fp16_zero2_growing_scale", unscale_by_the_old_scale, State.APPLIED),
        ("engine-direct-backward", "direct_loss_and_logits", divide_at_the_parameters, State.CONFLICT),
    ],
    ids=lambda value: value if str(value).startswith("engine-") else "",
)
def test_fork_with_a_fix_of_its_own(patch_id, fixture, build, state):
    if not may_hold(">=0.19.6", installed_version(DEEPSPEED)):
        pytest.skip("the stand-ins are written for 0.19.6 and later")
    assert before_and_after(PATCHES[patch_id], FIXTURES[fixture], build) is state
