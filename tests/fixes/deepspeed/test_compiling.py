"""Whatever torch.compile accepts without the plugin, it accepts with it, and the weights keep their bits."""

import functools

import pytest
import torch
from support import require
from torch import nn

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, start_engine, weights_of, zero
from ds_gradfix.verify.ranks import RanksFailed
from ds_gradfix.verify.trial import STOCK, on_ranks

pytestmark = pytest.mark.slow
compiled = functools.partial(torch.compile, backend="eager")
whole_graph = functools.partial(compiled, fullgraph=True)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def step(engine, x):
    engine.backward(engine(x).float().square().mean())
    engine.step()


def whole_step(engine, x):
    return functools.partial(compiled(step), engine, x)


def direct_step(engine, x):
    def take():
        engine(x).float().square().mean().backward()
        engine.step()

    return compiled(take)


def compiled_autograd(engine, x):
    def take():
        loss = engine(x).float().square().mean()
        with torch._dynamo.compiled_autograd._enable(compiled):
            engine.backward(loss)
        engine.step()

    return take


def engines_own_compile(engine, x):
    engine.compile(backend="eager", compile_kwargs={"fullgraph": True})
    return functools.partial(step, engine, x)


def compiled_engine(engine, x):
    forward = compiled(engine)
    return lambda: (engine.backward(forward(x).float().square().mean()), engine.step())


def beside_a_pass(make):
    """While the engine waits for its step, and so while `Parameter.grad` is watched."""

    def script(engine, x):
        other = make(model(), x.float())

        def take():
            engine.backward(engine(x).float().square().mean())
            other()
            engine.step()

        return take

    return script


@beside_a_pass
def another_optimizer(net, x):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    update, forward = compiled(lambda: (optimizer.step(), optimizer.zero_grad())), whole_graph(net)
    return lambda: (forward(x).sum().backward(), update())


@beside_a_pass
def reading_gradients(net, x):
    net(x).sum().backward()
    return whole_graph(lambda: sum(param.grad.norm() for param in net.parameters()))


@beside_a_pass
def function_transform(net, x):
    return functools.partial(whole_graph(torch.func.grad(lambda x: x.sin().sum())), x)


@beside_a_pass
def traced_autograd(net, x):
    torch._dynamo.config.trace_autograd_ops = True
    return whole_graph(lambda: torch.autograd.grad(net(x).sum(), list(net.parameters())))


def weights_after(script, config, device):
    engine = start_engine(model(), {**config, "gradient_accumulation_steps": 2})
    take = script(engine, torch.ones(3, 4, dtype=torch.bfloat16 if "bf16" in config else torch.float32))
    for _ in range(4):
        take()
    return [weight.tolist() for weight in weights_of(engine)]


CASES = [
    (whole_step, {}, 1),
    (whole_step, {**BF16, **zero(1)}, 1),
    (whole_step, zero(2), 2),
    (whole_step, zero(3), 1),
    (direct_step, zero(2), 1),
    (compiled_autograd, zero(1), 1),
    (compiled_autograd, zero(2), 2),
    (engines_own_compile, zero(2), 1),
    (compiled_engine, zero(3), 2),
    *((script, zero(2), 1) for script in (another_optimizer, reading_gradients, function_transform, traced_autograd)),
]


@pytest.mark.parametrize(("script", "config", "ranks"), CASES)
def test_what_compiles_on_stock_compiles_patched(script, config, ranks):
    require(DEEPSPEED)
    work = functools.partial(weights_after, script, config)
    try:
        stock = on_ranks(DEEPSPEED, work, ranks, STOCK)
    except RanksFailed as failure:
        pytest.skip(f"it fails on stock: {failure!s:.200}")
    assert on_ranks(DEEPSPEED, work, ranks) == stock
