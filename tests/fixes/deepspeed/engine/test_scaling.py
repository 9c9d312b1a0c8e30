"""Whatever the model returns and however backward is called, gradients are divided by the accumulation steps once."""

import copy
from functools import partial

import pytest
import torch
from support import assert_proves, assert_right, require
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed import data_parallel as parallel
from ds_gradfix.verify.fixtures.deepspeed import output_hooks as hooks
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import Net, squared_error, start_engine, train, zero
from ds_gradfix.verify.fixtures.deepspeed.half_precision import FP32_SUMS, GROWING_SCALE, STATIC_SCALE
from ds_gradfix.verify.trial import on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def deepspeed():
    require(DEEPSPEED)


def needs_direct_calls():
    if not may_hold(hooks.DIRECT_CALLS, installed_version(DEEPSPEED)):
        pytest.skip("this release has no direct loss.backward()")


class BothUsed(hooks.LossAndLogits):
    def loss(self, call, x, target, route):
        output = call(x, target, route)
        return output["loss"] + output["logits"].float().square().mean()


class SameTensorTwice(Net):
    def forward(self, x, target, route):
        return (super().forward(x, target, route),) * 2

    def loss(self, call, x, target, route):
        return call(x, target, route)[1]


class AuxiliaryAttribute(Net):
    def forward(self, x, target, route):
        self.auxiliary = self.stem(x).float().square().mean()
        return super().forward(x, target, route)

    def loss(self, call, x, target, route):
        return call(x, target, route) + self.auxiliary


class WeightPenalty(hooks.Logits):
    def loss(self, call, x, target, route):
        return super().loss(call, x, target, route) + self.head.weight.float().square().sum() / 10


class FedBack(hooks.Logits):
    def loss(self, call, x, target, route):
        return super().loss(call, call(x, target, "a"), target, "b")


class ChangedInPlace(hooks.Logits):
    def loss(self, call, x, target, route):
        return squared_error(call(x[None], target, route).mul_(2), target)


class HeadInCheckpoint(hooks.Logits):
    def forward(self, x, target, route):
        return self.stem(x).tanh()

    def loss(self, call, x, target, route):
        return squared_error(checkpoint(self.head, call(x, target, route), use_reentrant=True), target)


class EngineInCheckpoint(Net):
    def loss(self, call, x, target, route):
        return checkpoint(call, x.requires_grad_(), target, route, use_reentrant=True)


class TwoHeads(Net):
    def forward(self, x, target, route):
        hidden = self.stem(x).tanh()
        return self.head(hidden), self.branches["a"](hidden)

    def loss(self, call, x, target, route):
        return sum(squared_error(logits, target) for logits in call(x, target, route))


class TwoForwards(hooks.Logits):
    def loss(self, call, x, target, route):
        return squared_error(call(x, target, "a") + call(-x, target, "b"), target)


MODELS = [
    Net,
    hooks.Logits,
    hooks.Halves,
    hooks.LossAndLogits,
    hooks.Dataclass,
    hooks.GradientPenalty,
    BothUsed,
    SameTensorTwice,
    AuxiliaryAttribute,
    ChangedInPlace,
    TwoHeads,
    TwoForwards,
    FedBack,
]
# These use parameters outside the engine's forward pass, or recompute it, which ZeRO-3 does not allow.
UNPARTITIONED_MODELS = [WeightPenalty, HeadInCheckpoint, EngineInCheckpoint]


def direct_module_loop(engine, forwards):
    hooks.direct_loop(engine, [lambda engine, forward=forward: forward(engine.module) for forward in forwards])


def explicit_gradient_loop(engine, forwards):
    for forward in forwards:
        loss = engine.scale(forward(engine))
        torch.autograd.backward([loss / 2], [torch.tensor(2.0)], inputs=list(engine.module.parameters()))
        engine.step()


def mixed_loop(engine, forwards):
    """The argument of one call must not outlive it."""
    engine.backward(forwards[0](engine) / len(forwards), scale_wrt_gas=False)
    engine.step()
    hooks.direct_loop(engine, forwards[1:])


def retained_graph_loop(engine, forwards):
    for forward in forwards:
        loss = forward(engine)
        engine.backward(loss / 4, True)
        engine.backward(loss * 3 / 4)
        engine.step()


def assert_all_right(models, config, loop, tolerance=1e-4, ranks=2):
    def errors(device):
        job = partial(train, device, config, loop=loop, micro_batches=3, steps=2)
        return {model.__name__: compare(job(model=model)).error for model in models}

    for found in on_ranks(DEEPSPEED, errors, ranks):
        assert not {name: error for name, error in found.items() if not error <= tolerance}


@pytest.mark.parametrize("loop", [parallel.engine_loop, parallel.trainer_loop, hooks.module_loop])
@pytest.mark.parametrize("stage", [0, 2])
def test_engine_backward(stage, loop):
    assert_all_right(MODELS + UNPARTITIONED_MODELS, zero(stage), loop)


@pytest.mark.parametrize(
    ("stage", "loop"), [(1, hooks.direct_loop), (2, hooks.direct_loop), (2, direct_module_loop), (1, mixed_loop)]
)
def test_direct_backward(stage, loop):
    needs_direct_calls()
    assert_all_right(MODELS + UNPARTITIONED_MODELS, zero(stage), loop)


def test_direct_backward_with_a_gradient_and_inputs():
    needs_direct_calls()
    assert_all_right(MODELS, zero(1), explicit_gradient_loop)


@pytest.mark.parametrize("loop", [parallel.engine_loop, hooks.direct_loop])
@pytest.mark.parametrize(
    ("config", "tolerance"),
    [
        (zero(3), 1e-4),
        (zero(2, offload=True), 1e-4),
        (FP32_SUMS, parallel.HALF_TOLERANCE),
        ({**zero(1), **GROWING_SCALE}, parallel.HALF_TOLERANCE),
    ],
    ids=["zero3", "offload", "fp32_sums", "fp16"],
)
def test_other_optimizers(config, tolerance, loop):
    needs_direct_calls()
    assert_all_right([hooks.Dataclass, BothUsed, TwoForwards], config, loop, tolerance)


def test_two_passes_over_one_graph():
    needs_direct_calls()
    assert_all_right([Net, BothUsed], FP32_SUMS, retained_graph_loop, parallel.HALF_TOLERANCE, ranks=1)


@pytest.mark.parametrize("loop", [parallel.engine_loop, hooks.direct_loop])
@pytest.mark.parametrize(("model", "steps"), [(Net, 3), (TwoHeads, 3), (TwoHeads, 4), (TwoForwards, 3)])
def test_right_jobs_keep_every_bit(model, steps, loop):
    job = partial(train, config=zero(1), model=model, loop=loop, micro_batches=steps)
    runs_on = hooks.DIRECT_CALLS if loop is hooks.direct_loop else ""
    assert_proves(DEEPSPEED, Fixture("right", "", job, ranks=1, runs_on=runs_on))


def test_no_sync_with_every_model():
    if not may_hold(">=0.16.0", installed_version(DEEPSPEED)):
        pytest.skip("this release has no no_sync")
    assert_all_right(MODELS, zero(1), hooks.no_sync_loop)


def test_backward_returns_the_divided_loss():
    def losses(device):
        rows = []
        for config, dtype in (({}, torch.float32), (STATIC_SCALE, torch.float16)):
            engine = start_engine(nn.Linear(2, 1), {**config, "gradient_accumulation_steps": 4})
            for call in (engine, engine.module):
                loss = call(torch.ones(2, dtype=dtype)).sum()
                rows.append(("loss", engine.backward(loss), loss / 4))
        return rows

    assert_right(DEEPSPEED, Fixture("returned", "", losses, ranks=1, tolerance=1e-3))


def test_compiled_engine():
    def compiled_loop(engine, forwards):
        compiled = torch.compile(engine, backend="eager")
        parallel.engine_loop(engine, [lambda _, forward=forward: forward(compiled) for forward in forwards])

    assert_all_right([BothUsed], {}, compiled_loop, ranks=1)


@pytest.mark.parametrize("model", [Net, hooks.Dataclass])
def test_direct_backward_without_zero_is_refused(model):
    needs_direct_calls()
    job = partial(train, model=model, loop=hooks.direct_loop)
    fixture = Fixture("refused", "", job, ranks=1, refusal="Please use engine.backward(loss)")
    assert assert_right(DEEPSPEED, fixture).result == "refused"


def test_backward_that_is_no_training_pass_is_left_alone():
    needs_direct_calls()

    def gradients(device):
        torch.manual_seed(0)
        plain, x = nn.Linear(4, 4), torch.randn(4)
        engine = start_engine(copy.deepcopy(plain), {**zero(1), "gradient_accumulation_steps": 3})

        def slope(call, inputs_only=False):
            leaf = x.clone().requires_grad_()
            call(leaf).square().sum().backward(inputs=[leaf] if inputs_only else None)
            return leaf.grad

        wanted = torch.autograd.grad(plain(x.requires_grad_()).square().sum(), x)[0]
        x = x.detach()
        rows = [("another model", slope(plain), wanted), ("in evaluation", slope(engine.module.eval()), wanted)]
        rows.append(("inputs only", slope(engine, inputs_only=True), wanted))
        output = engine(x)
        rows.append(("query of the output", torch.autograd.grad(output.sum(), output)[0], torch.ones(4)))
        engine.destroy()
        return [*rows, ("after destroy", slope(engine.module.train()), wanted)]

    assert_right(DEEPSPEED, Fixture("untouched", "", gradients, ranks=1))


def two_engines(device, steps, combine):
    torch.manual_seed(0)
    plain, batches = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), torch.randn(3, 4)
    trained = copy.deepcopy(plain)
    engines = [start_engine(net, {**zero(1), "gradient_accumulation_steps": n}) for net, n in zip(trained, steps)]
    for x in batches:
        (combine(*plain, x).square().mean() / len(batches)).backward()
        combine(*engines, x).square().mean().backward()
        for engine in engines:
            engine.step()
    pairs = zip(plain.named_parameters(), trained.parameters())
    return [(name, (start - end) / parallel.RATE, start.grad) for (name, start), end in pairs]


def in_series(first, second, x):
    return second(first(x))


def with_a_shortcut(first, second, x):
    hidden = first(x)
    return second(hidden) + hidden


@pytest.mark.parametrize("combine", [in_series, with_a_shortcut])
def test_one_engine_feeds_another(combine):
    needs_direct_calls()
    assert_right(DEEPSPEED, Fixture("two", "", partial(two_engines, steps=(3, 3), combine=combine)))


def test_each_engine_divides_by_its_own_steps():
    def gradients(device):
        torch.manual_seed(0)
        plain, x = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), torch.randn(4)
        trained, steps = copy.deepcopy(plain), (3, 2)
        engines = [start_engine(net, {**zero(1), "gradient_accumulation_steps": n}) for net, n in zip(trained, steps)]
        with_a_shortcut(*plain, x).square().mean().backward()
        with_a_shortcut(*engines, x).square().mean().backward()
        pairs = zip(plain, trained, steps)
        return [(f"{n} steps", ours.weight.grad * n, theirs.weight.grad) for theirs, ours, n in pairs]

    needs_direct_calls()
    assert_right(DEEPSPEED, Fixture("two", "", gradients, ranks=1))
