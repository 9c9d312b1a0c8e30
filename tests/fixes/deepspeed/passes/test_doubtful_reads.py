"""A read of a `.grad` that ZeRO has emptied may be a log or a guarded clear. The plugin does not guess which."""

import inspect

import pytest
import torch
from jobs import engines
from jobs.job import Action, Config, Job
from jobs.outcome import outcome_of
from jobs.script import Script
from support import require

from ds_gradfix.errors import GradfixError
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.trial import on_ranks


def log(engine):
    return [parameter.grad.norm() for parameter in engine.parameters() if parameter.grad is not None]


def clear_where_present(engine):
    for parameter in (each for each in engine.parameters() if each.grad is not None):
        parameter.grad = None


def zeros_for_unused(engine):
    for parameter in (each for each in engine.parameters() if each.grad is None):
        parameter.grad = torch.zeros_like(parameter)


def log_safely(engine):
    from deepspeed.utils import safe_get_full_grad

    return [safe_get_full_grad(parameter) for parameter in engine.parameters()]


def log_and_clear(engine):
    log(engine)
    engine.zero_grad()


def clear_through_a_variable(engine, nothing=None):
    for parameter in engine.parameters():
        parameter.grad = nothing


def miss_of_two_passes(stage, between, keeps_the_first=True):
    """Both are in one micro-batch. Returns the error's text if the second is refused."""

    def work(device):
        script = Script(Job(Config(stage)), folder=None)
        script.reference.start_from(engines.weights_of(script.engine))
        script.backward(script.loss(0))
        between(script.engine)
        try:
            script.backward(script.loss(1))
        except GradfixError as error:
            return str(error)
        for number in (0, 1) if keeps_the_first else (1,):
            script.add_to_reference(number)
        script.engine.step()
        return script.reference.worst_miss(engines.weights_of(script.engine))[0]

    require(DEEPSPEED)
    return on_ranks(DEEPSPEED, work, 1)[0]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("read", [log, clear_where_present, zeros_for_unused])
def test_the_error_names_the_line_and_both_ways_out(stage, read):
    message = miss_of_two_passes(stage, read)
    assert f"{__file__}:{inspect.getsourcelines(read)[1] + 1} read .grad of stem.weight" in message
    assert "engine.zero_grad()" in message and "safe_get_full_grad" in message


@pytest.mark.parametrize("stage", [2, 3])
def test_a_guarded_clear_is_refused_with_no_forward_call_after_it(stage):
    require(DEEPSPEED)
    job = Job(Config(stage), steps=((Action("drop", clear="hand if present"),),), loop="forwards first")
    assert " read .grad of " in outcome_of(job).detail


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("between", "keeps"), [(log_safely, True), (log_and_clear, False), (clear_through_a_variable, False)]
)
def test_what_leaves_no_doubt_trains_as_in_one_process(stage, between, keeps):
    assert miss_of_two_passes(stage, between, keeps) < 1
