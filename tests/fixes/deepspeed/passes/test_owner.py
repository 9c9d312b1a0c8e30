"""One module owns the backward pass, a plain step stays simple, and patches go off one at a time."""

import sys
import traceback

import pytest
import torch
from jobs.job import Action, Config, Job, Model
from jobs.outcome import outcome_of
from jobs.strategies import release_is
from support import require

from ds_gradfix import State
from ds_gradfix.activation import REGISTRY
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.fixes.deepspeed.engine import seams
from ds_gradfix.fixes.deepspeed.passes.record import OWNER, Origin, Progress, live_engines, passes_of
from ds_gradfix.registry import Selection
from ds_gradfix.registry.chains import declared_handlers
from ds_gradfix.registry.lazy import loaded
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import WIDTH, Net, start_engine, zero
from ds_gradfix.verify.trial import STOCK, Plugin, on_ranks

CLEARS = "zero-cleared-gradients"


@pytest.fixture(autouse=True)
def _deepspeed():
    require(DEEPSPEED)


def loss_of(engine):
    return engine(*torch.randn(2, 3, WIDTH), "ab")


def test_nobody_else_handles_a_passs_seams():
    handlers = declared_handlers(REGISTRY.patches(DEEPSPEED))
    owned = (seams.BACKWARD, seams.AUTOGRAD_BACKWARD, seams.PROLOGUE, seams.EPILOGUE, seams.REDUCE, seams.STEP)
    assert [handlers[seam] for seam in owned] == [[OWNER]] * len(owned)


def test_a_plain_zero2_step_enters_few_handlers_and_frames():
    def work(device):
        # A speed patch runs in place of DeepSpeed's function, and so adds nothing to follow.
        patches, engine = [each for each in REGISTRY.patches(DEEPSPEED) if each.mends], start_engine(Net(), zero(2))
        declared = [each for patch in patches for part in patch.parts for each in part.handlers]
        declared += [each for patch in patches for each in patch.listeners]
        codes = {getattr(loaded(each.function), "__code__", None) for each in declared}
        entered, frames = set(), []

        def note(frame, event, argument):
            # `receive` is what a handler that is made for each optimizer calls.
            if event == "call" and (frame.f_code in codes or frame.f_code.co_name == "receive"):
                entered.add(frame.f_code)
            if event == "call" and frame.f_code is seams.AUTOGRAD_BACKWARD.own_code()[-1].__code__:
                stack = (each.f_globals["__name__"] for each, _ in traceback.walk_stack(frame))
                frames.extend(name for name in stack if name.startswith(("ds_gradfix.fixes", "ds_gradfix.registry")))

        for profile in (None, note):  # the ranks agree on their order in the first step
            sys.setprofile(profile)
            engine.backward(loss_of(engine))
            engine.step()
        sys.setprofile(None)
        return sorted(code.co_name for code in entered), frames

    for handlers, frames in on_ranks(DEEPSPEED, work, 2):
        assert 0 < len(handlers) <= 25 and 0 < len(frames) <= 6, (handlers, frames)


def test_the_record_says_whose_pass_it_is_and_where():
    def work(device):
        first, second = (start_engine(Net(), zero(1)) for _ in range(2))
        seen = []

        def look(gradient):
            seen.append([(passes_of(each).running.origin, passes_of(each).running.progress) for each in live_engines()])

        for run in (first.backward, torch.Tensor.backward):
            loss = loss_of(first)
            loss.register_hook(look)
            run(loss)
        state = passes_of(first).running, passes_of(first).step.has_sums, passes_of(second).step.has_sums
        first.step()
        second.destroy()
        return seen, state, passes_of(first).step.has_sums, live_engines() == [first]

    own, another, direct = ((origin, Progress.RUNNING) for origin in (Origin.OWN, Origin.ANOTHER_ENGINE, Origin.DIRECT))
    assert on_ranks(DEEPSPEED, work, 1) == [([[own, another], [direct, direct]], (None, True, False), False, True)]


def test_no_other_patch_goes_off_with_the_one_for_clears():
    def applied(selection):
        return {row.id for row in REGISTRY.status([DEEPSPEED], selection) if row.state is State.APPLIED}

    assert applied(Selection()) - applied(Selection(disable=frozenset([CLEARS]))) == {CLEARS}


def dropping(config, clear="engine", kind="drop", **options):
    return Job(config, steps=((), (Action(kind, clear=clear),)), **options)


SUMS_IN_FP32 = Config(stage=1, precision="bf16", fp32_sums=True)
RIGHT_BY_ACCIDENT = {
    "second_pass_replaces_the_first": (">=0.18.3,<0.20.2", dropping(Config(stage=2))),
    "on_the_host": (">=0.15.2,<0.19.0", dropping(Config(stage=2, offload=True))),
    "stage3_counts_anew": ("<0.18.3", dropping(Config(stage=3), "optimizer")),
    "sums_stay_in_grad": (">=0.17.6,<0.18.5", dropping(SUMS_IN_FP32)),
    "prologue_wipes_a_failed_pass": (">=0.18.5", dropping(SUMS_IN_FP32, "inner optimizer", "fail")),
    "overlooked_direct_pass": (">=0.18.3", dropping(Config(stage=1), model=Model(returns="object"), loop="direct")),
}


@pytest.mark.parametrize("name", RIGHT_BY_ACCIDENT)
def test_without_that_patch_a_clear_still_drops_what_stock_loses(name):
    releases, job = RIGHT_BY_ACCIDENT[name]
    if not release_is(releases):
        pytest.skip(f"needs deepspeed {releases}")
    assert outcome_of(job, Plugin(disable=(CLEARS,))).result == "right", f"stock: {outcome_of(job, STOCK)}"


def test_a_pass_that_is_dropped_between_micro_batches_is_logged_in_a_later_step_too():
    job = dropping(SUMS_IN_FP32._replace(offload=True, micro_batches=2))
    is_wrong_without = outcome_of(job, Plugin(disable=(CLEARS,))).result == "wrong"
    assert any(CLEARS in line for line in outcome_of(job).changes) == is_wrong_without
