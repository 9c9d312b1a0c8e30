"""The gradient audit on plain modules. Each case runs in a rank of its own, so this process never runs backward."""

import copy
import functools
import io
import subprocess
import sys

import pytest
import torch
from audit_support import hook_count, summary
from support import CHECKOUT
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_gradfix
from ds_gradfix.checking.audit.findings import NO_GRADIENT, NON_FINITE, ONLY_ZEROS, Finding, lines
from ds_gradfix.verify.ranks import run_ranks


def forked(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        import torch._dynamo  # noqa: F401  optimizers import it, which is slow

        run_ranks(lambda: test(*args, **kwargs), 1)

    return run


class Net(nn.Module):
    """`middle(net, hidden)` runs between the stem and the head."""

    def __init__(self, middle=lambda net, hidden: net.body(hidden)):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head, self.middle = nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False), middle
        self.body = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())

    def forward(self, x):
        return self.head(self.middle(self, self.stem(x)))


class Detach(nn.Module):
    def forward(self, x):
        return x.detach()


def with_detach_layer():
    net = Net()
    net.body.append(Detach())
    return net


def frozen_stem_and_checkpoint():
    net = Net(lambda net, hidden: checkpoint(net.body, hidden, use_reentrant=True))
    net.stem.requires_grad_(False)
    return net


def lora():
    net = Net(lambda net, hidden: net.body(hidden) + net.b(net.a(hidden))).requires_grad_(False)
    net.a, net.b = nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)
    nn.init.zeros_(net.b.weight)
    return net


def backward(model):
    (model(torch.randn(3, 4)) - 1).square().mean().backward()


def train(model, steps=3, rate=lambda step: 0.1, micro_batches=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate(step)
        for _ in range(micro_batches):
            backward(model)
        optimizer.step()
        optimizer.zero_grad()


STEM, BODY = "stem.weight", "body.0.weight"
FAULTS = {
    "detach_layer": (with_detach_layer, {STEM: (NO_GRADIENT, "body.2"), BODY: (NO_GRADIENT, "body.2")}),
    "detach_call": (lambda: Net(lambda net, x: net.body(x.detach())), {STEM: (NO_GRADIENT, "")}),
    "unused_layer": (lambda: Net(lambda net, x: x), {BODY: (NO_GRADIENT, None)}),
    "checkpoint_after_frozen": (frozen_stem_and_checkpoint, {BODY: (NO_GRADIENT, "")}),
    "times_zero": (lambda: Net(lambda net, x: x + 0 * net.body(x)), {BODY: (ONLY_ZEROS, None)}),
    "nan": (lambda: Net(lambda net, x: net.body((0 * x).sqrt() + 1)), {STEM: (NON_FINITE, None)}),
}
HEALTHY = {
    "plain": Net,
    "lora": lora,
    "checkpoint": lambda: Net(lambda net, x: checkpoint(net.body, x, use_reentrant=True)),
    "checkpoint_without_reentry": lambda: Net(lambda net, x: checkpoint(net.body, x, use_reentrant=False)),
    "weight_used_by_the_parent": lambda: Net(lambda net, x: x @ net.body[0].weight),
    "in_place": lambda: Net(lambda net, x: net.body(x.mul_(2))),
    "scripted": lambda: nn.Sequential(torch.jit.script(nn.Linear(4, 1))),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(1)),
    "compiled": lambda: torch.compile(Net(), backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize(("build", "expected"), FAULTS.values(), ids=FAULTS)
@forked
def test_faults_are_named_and_hooks_removed(build, expected):
    model = build()
    hooks = hook_count(model)
    audit = ds_gradfix.audit(model)
    train(model)
    assert audit.finished
    assert summary(audit) == expected
    assert hook_count(model) == hooks


@pytest.mark.parametrize("build", HEALTHY.values(), ids=HEALTHY)
@forked
def test_healthy_models_are_quiet_and_unchanged(build):
    results = []
    for audited in (False, True):
        torch.manual_seed(0)
        model = build()
        audit = ds_gradfix.audit(model) if audited else None
        train(model, steps=4)
        results.append(nn.utils.parameters_to_vector(model.parameters()))
    assert audit.finished
    assert audit.findings == []
    assert torch.equal(*results)


@forked
def test_lora_is_given_time_to_warm_up():
    model = lora()
    audit = ds_gradfix.audit(model)
    train(model, steps=7, rate=lambda step: 0.1 * (step >= 5))
    assert (audit.finished, audit.findings) == (True, [])


@forked
def test_lora_is_not_blamed_if_the_audit_ends_before_a_step():
    model = lora()
    with ds_gradfix.audit(model) as audit:
        backward(model)
    assert (audit.finished, audit.findings) == (True, [])


@forked
def test_a_dead_adapter_is_found():
    model = lora()
    nn.init.zeros_(model.a.weight)
    audit = ds_gradfix.audit(model)
    train(model)
    assert summary(audit) == {"a.weight": (ONLY_ZEROS, None), "b.weight": (ONLY_ZEROS, None)}


@pytest.mark.parametrize("set_to_none", [True, False])
@forked
def test_a_loop_without_an_optimizer(set_to_none):
    model = with_detach_layer()
    audit = ds_gradfix.audit(model)
    for step in range(4):
        assert not audit.finished, step
        backward(model)
        backward(model)
        model.zero_grad(set_to_none)
    assert audit.finished
    assert set(summary(audit)) == {STEM, BODY}


@forked
def test_two_optimizers_a_closure_and_a_neighbouring_hook():
    model, other = Net(), Net()
    audit = ds_gradfix.audit(model)
    calls = []
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(lambda *_: calls.append(1))
    first, second = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (model.stem, model.head))
    for _ in range(3):
        assert not audit.finished
        model(torch.randn(3, 4))
        train(other, steps=2)
        first.step(lambda: backward(model))
        second.step()
    assert (audit.finished, audit.findings, len(calls)) == (True, [], 12)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs GradScaler and fused SGD on the CPU")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clear_after_forward", [False, True])
@forked
def test_steps_that_grad_scaler_skips_are_healthy(fused, clear_after_forward):
    model = Net()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused), torch.amp.GradScaler("cpu", 2.0**24)
    audit = ds_gradfix.audit(model)
    for _ in range(20):
        with torch.autocast("cpu", torch.float16):
            loss = (model(torch.randn(3, 4)).float() - 1).square().mean()
        if clear_after_forward:
            optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if not clear_after_forward:
            optimizer.zero_grad()
    assert scaler.get_scale() < 2.0**20
    assert (audit.finished, audit.findings) == (True, [])


@forked
def test_evaluation_freezing_and_thawing():
    model = Net()
    model.stem.requires_grad_(False)
    audit = ds_gradfix.audit(model)
    model.stem.requires_grad_(True)
    model.body.requires_grad_(False)
    with torch.no_grad():
        model(torch.randn(3, 4))
    train(model)
    assert (audit.finished, audit.findings) == (True, [])


@forked
def test_sparse_and_complex_gradients():
    model = nn.ModuleList([nn.Embedding(5, 2, sparse=True), nn.Linear(2, 2, dtype=torch.complex64)])
    with ds_gradfix.audit(model) as audit:
        model[1](model[0](torch.tensor([1])).to(torch.complex64)).abs().sum().backward()
    assert (audit.finished, audit.findings) == (True, [])


class FusedWeightGradient(torch.autograd.Function):
    """A STAND-IN for Megatron's `gradient_accumulation_fusion`, which needs a CUDA kernel."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        ctx.weight.main_grad += grad.T @ ctx.x
        ctx.weight.grad_added_to_main_grad = True
        return grad @ ctx.weight, torch.full_like(ctx.weight, torch.nan)


@forked
def test_a_fused_kernels_dummy_gradient_is_ignored():
    model = Net(lambda net, x: FusedWeightGradient.apply(x, net.body[0].weight))
    model.body[0].weight.main_grad = torch.zeros(4, 4)
    with ds_gradfix.audit(model) as audit:
        backward(model)
    assert (audit.finished, audit.findings) == (True, [])


@forked
def test_copies_and_pickles_are_not_watched():
    model = nn.Sequential(nn.Linear(4, 1))
    audit = ds_gradfix.audit(model)
    torch.save(model, io.BytesIO())
    train(copy.deepcopy(model))
    assert not audit.finished
    assert ds_gradfix.audit(model) is audit


@forked
def test_an_interrupted_step_is_not_judged():
    model = Net()
    with pytest.raises(KeyError), ds_gradfix.audit(model) as audit:
        raise KeyError(model(torch.randn(3, 4)))
    assert (audit.finished, audit.findings) == (True, [])


def test_an_audit_that_saw_nothing_says_so(caplog):
    assert ds_gradfix.audit(Net()).finish() == []
    assert "nothing was checked" in caplog.text


@pytest.mark.parametrize(
    ("model", "steps", "text"),
    [
        ("model", 3, "not the str 'model'"),
        ([], 3, r"not the list \[\]"),
        ([nn.Tanh(), None], 3, "not the NoneType"),
        (nn.Tanh(), 0, "positive integer, not 0"),
        (nn.Tanh(), True, "positive integer, not True"),
    ],
)
def test_bad_arguments(model, steps, text):
    with pytest.raises(ds_gradfix.SettingsError, match=text):
        ds_gradfix.audit(model, steps)


def test_a_long_report_is_shortened():
    (text,) = lines([Finding(f"p{n}", NO_GRADIENT, 3, 1, "m", f"cause {n // 10}") for n in range(100)], steps=3)
    assert text.splitlines()[0] == "audit, rank 3, stage 1: 100 trainable parameters got no gradient in 3 steps"
    assert text.splitlines()[1] == "  p0, p1, p2, p3, p4, p5 and 4 more: cause 0"
    assert text.splitlines()[-1] == "  p50, p51, p52, p53, p54, p55 and 44 more: other causes"


def test_a_short_script_gets_its_report_at_exit():
    script = """
import sys, ds_gradfix
assert "torch" not in sys.modules
import torch
model = torch.nn.ModuleDict({"used": torch.nn.Linear(1, 1), "spare": torch.nn.Linear(1, 1)})
ds_gradfix.audit(model)
model["used"](torch.ones(1)).backward()
"""
    options = {"cwd": CHECKOUT, "capture_output": True, "text": True, "timeout": 120}
    result = subprocess.run([sys.executable, "-c", script], check=True, **options)
    assert "spare.weight, spare.bias: spare (Linear) was not seen to run" in result.stderr
