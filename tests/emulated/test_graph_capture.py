"""The audit and the check beside CUDA graphs. The emulator only imitates a capture: the work is done at once."""

import contextlib
import functools
import logging.handlers
import sys
import types

import pytest
import torch
from stand_ins.emulated_cuda import events, take_findings
from torch import nn
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import start_engine

from .ranks import on_emulated_ranks


class Graph(TorchDispatchMode):
    """Stands in for `torch.cuda.CUDAGraph`: a replay computes the captured results again, in their own memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.calls.append((functools.partial(operation, *args, **(kwargs or {})), result))
        return result

    def replay(self):
        for call, result in self.calls:
            result.data.copy_(call())


@contextlib.contextmanager
def capture(graph, **options):
    with events.capturing(), graph:
        yield


def on_a_rank(work):
    def prepared(device):
        torch.cuda.CUDAGraph = torch.cuda.graphs.CUDAGraph = Graph
        torch.cuda.graph, torch.cuda.graphs.graph_pool_handle = capture, lambda: None
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
        return work(model, torch.ones(3, 4, device=device))

    return on_emulated_ranks(DEEPSPEED, prepared, 1)[0]


def step(engine, x):
    engine.backward(engine(x).square().mean())
    engine.step()


@pytest.mark.parametrize("how", ["torch.cuda", "imported before"])
def test_graphed_callables_are_made_and_then_checked(how):
    """torch's own function, which refuses modules with hooks."""

    def work(model, x):
        script = sys.modules["script"] = types.ModuleType("script")
        script.make_graphed_callables = original = torch.cuda.make_graphed_callables
        engine = start_engine(model, {})
        audit, check = ds_gradfix.audit(engine, 2), ds_gradfix.check(engine, steps=2)
        samples = (x,), (x.clone().requires_grad_(),)
        hooks = len(model[0]._forward_hooks)
        (torch.cuda if how == "torch.cuda" else script).make_graphed_callables(tuple(model), samples)
        assert hooks == len(model[0]._forward_hooks) > 0
        assert not audit._gradients.arrived, "the warm-up passes are no training"
        for _ in range(2):
            step(engine, x)
        assert script.make_graphed_callables is torch.cuda.make_graphed_callables is original
        return check.verdict, audit.finished, audit.findings, list(take_findings().races)

    assert on_a_rank(work) == ("match", True, [], [])


def operations_of(run):
    with profile() as recorded:
        run()
    return {event.key: event.count for event in recorded.key_averages() if event.key.startswith("aten::")}


def test_a_captured_step_holds_nothing_of_ours():
    def work(model, x):
        engine = start_engine(model, {})
        step(engine, x)
        with events.capturing():
            alone = operations_of(lambda: step(engine, x))
        ds_gradfix.audit(engine)
        check = ds_gradfix.check(engine)
        with events.capturing():
            watched = operations_of(lambda: step(engine, x))
        check.finish()
        return alone, watched, check.verdict

    alone, watched, verdict = on_a_rank(work)
    assert "aten::addmm" in alone
    assert (watched, verdict) == (alone, "not checked")


@pytest.mark.parametrize("captured", ["before the check", "during the check"])
def test_a_step_with_a_replayed_backward_pass_is_no_match(captured):
    """The graph adds nothing to the gradients, so the rest of each step would pass for right."""

    def work(model, x):
        log = logging.handlers.BufferingHandler(100)
        logging.getLogger("ds_gradfix").addHandler(log)
        engine = start_engine(model, {})
        audit, check = ds_gradfix.audit(engine), ds_gradfix.check(engine)
        if captured == "during the check":
            with events.capturing():
                torch.autograd.grad(model(x).sum(), list(model.parameters()))
        for _ in range(3):
            with torch.set_grad_enabled(captured == "before the check"):
                Graph().replay()
            step(engine, x)
        return check.verdict, check.reason, audit.findings, [record.getMessage() for record in log.buffer]

    verdict, reason, findings, log = on_a_rank(work)
    assert (verdict, "a CUDA graph" in reason, findings) == ("not checked", True, [])
    assert any("audit, rank 0: ended after 0 steps, because a CUDA graph" in line for line in log)


def test_a_graph_for_inference_does_not_stop_the_check():
    def work(model, x):
        engine = start_engine(model, {})
        check = ds_gradfix.check(engine, steps=1)
        with torch.no_grad():
            with events.capturing():
                model(x)
            Graph().replay()
        step(engine, x)
        return check.verdict

    assert on_a_rank(work) == "match"


@pytest.mark.parametrize("transposed", [False, True])
def test_the_audit_copies_no_gradient(transposed):
    def work(model, x):
        model = nn.ParameterList([torch.ones(256, 256, device=x.device)])
        gradient = torch.ones_like(model[0]).t() if transposed else torch.ones_like(model[0])
        audit = ds_gradfix.audit(model)
        return operations_of(lambda: torch.autograd.grad(model[0] + 1, [model[0]], gradient)), audit._gradients.arrived

    operations, arrived = on_a_rank(work)
    assert arrived
    assert not {"aten::abs", "aten::clone", "aten::contiguous"} & set(operations)
