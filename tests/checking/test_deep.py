"""The deep check on DeepSpeed's engine: what it finds, what it lets pass, and that the job does not notice it."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
from checked_engines import FP16, engine_for, run
from deep_cases import (
    COMMUNICATING,
    FAULTY,
    MEANT,
    REVERSAL,
    RIGHT,
    WORDS,
    Host,
    function,
    gather_function,
    on_hidden,
    recomputed,
    sine,
    summed,
)
from deep_support import batch_for, checked, train
from support import assert_in_the_manual

import ds_gradfix
from ds_gradfix.checking.deep import collectives, memory, torch_internals
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, zero

pytestmark = pytest.mark.slow
SETUPS = {"zero0": {}, "zero3_bf16": {**zero(3), **BF16}}
# They use the stem's weights outside the stem, which ZeRO-3 does not allow.
SCHEMA = "(Tensor x) -> Tensor"
NOT_UNDER_ZERO3 = ("function_with_weights", "view_without_a_graph")


def assert_no_problem(problem_with, cases, config):
    """The cases that need no peer run on one rank, which is much faster."""
    names = [name for name in cases if not config or name not in NOT_UNDER_ZERO3]
    problems = run(lambda: {name: problem_with(name) for name in names if name not in COMMUNICATING}, ranks=1)
    problems.update(run(lambda: {name: problem_with(name) for name in names if name in COMMUNICATING}))
    assert not any(problems.values()), "\n".join(f"{name}: {problem}" for name, problem in problems.items() if problem)


def through(gather):
    """The whole gradient of the first layers comes through the gather."""
    return on_hidden(lambda hidden: gather(hidden).unflatten(0, (2, -1)).sin().sum(0))


@pytest.mark.parametrize("config", SETUPS.values(), ids=SETUPS)
def test_right_jobs_match_whole_and_keep_every_bit(config):
    cases = {**RIGHT, **MEANT}

    def problem_with(name):
        change = cases[name]
        report, text, digest = checked(change, config)
        is_whole = report.verdict == "match" and report.depth[1:3] == (7, 7) and not report.not_covered
        is_noted = any("meant" in note for note in report.notes)
        keeps_bits = torch.tensor(int(digest == checked(change, config, deep=False)[2]))
        dist.all_reduce(keeps_bits, dist.ReduceOp.MIN)
        return (not is_whole or is_noted != (name in MEANT)) * text + "other bits" * (not keeps_bits)

    assert_no_problem(problem_with, cases, config)


@pytest.mark.parametrize("config", SETUPS.values(), ids=SETUPS)
def test_each_fault_is_named(config):
    def problem_with(name):
        change, kind, words = FAULTY[name]
        report, text, _ = checked(change, config)
        return text * ([(each.of, words in each.cause) for each in report.findings] != [(kind, True)])

    assert_no_problem(problem_with, FAULTY, config)


@pytest.mark.parametrize(
    ("config", "error"), [({}, 0.0003), ({**zero(1), **FP16}, 0.006), (BF16, 0.04)], ids=["fp32", "fp16", "bf16"]
)
def test_the_smallest_error_that_it_sees_in_a_function(config, error):
    """docs/check.md gives these."""
    gathers = [gather_function(lambda g, each=each: (1 + each) * summed(g)) for each in (2 * error, error / 4)]
    changes = [*(on_hidden(sine(factor=1 + each)) for each in (error, error / 4)), *map(through, gathers)]
    assert run(lambda: [checked(change, config)[0].verdict for change in changes]) == ["mismatch", "match"] * 2


def test_a_llama_with_lora_and_checkpoints_under_zero3():
    import peft
    import transformers

    def model():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes))
        llama.gradient_checkpointing_enable({"use_reentrant": True})
        return peft.get_peft_model(llama, peft.LoraConfig(r=4, lora_dropout=0.1, init_lora_weights=False))

    def work():
        check = ds_gradfix.check(engine := engine_for({**zero(3), **BF16}, model), steps=1, deep=True)
        train(engine, loss=lambda engine: engine(ids := batch_for(engine), labels=ids, use_cache=False).loss)
        return check.verdict, check.report.depth[1:3], check.report.not_covered

    transformers.LlamaForCausalLM  # noqa: B018 (imported once, and not by each rank)
    assert run(work) == ("match", (8, 8), [])


def test_a_factor_is_said_as_one_and_can_be_accepted_or_raised():
    def work():
        change = FAULTY["function"][0]
        with pytest.raises(ds_gradfix.MismatchError, match="Sine"):
            checked(change, raise_on_mismatch=True)
        return checked(change)[:2], checked(change, accept=["custom-backward"])[0], checked(change, deep=False)[0]

    (report, text), accepted, shallow = run(work)
    assert (report.findings[0].parameter, report.findings[0].ratio) == ("Sine", pytest.approx(0.5))
    assert_in_the_manual("docs/check.md", text)
    assert (accepted.verdict, accepted.notes) == ("match", ["accepted: custom-backward"])
    assert (shallow.verdict, shallow.depth) == ("match", None)


def test_a_loss_that_ignores_its_gradient_is_found_where_that_gradient_is_1():
    def work():
        reports = []
        for heeds in (True, False):
            loss = function(torch.norm, lambda g, x, heeds=heeds: x / x.norm() * (g if heeds else 1), "Norm")
            engine = engine_for({"gradient_accumulation_steps": 1}, lambda: torch.nn.Linear(4, 4))
            check = ds_gradfix.check(engine, steps=1, deep=True)
            train(engine, loss=lambda engine, loss=loss: loss(engine(torch.randn(3, 4))))
            reports.append(
                [(each.parameter, round(each.ratio, 3), "It got 1" in each.cause) for each in check.findings]
            )
        return reports

    assert run(work, ranks=1) == [[], [("Norm", 2, True)]]


def test_stops_inside_a_checkpoint_of_the_models_own_leave_only_its_plumbing_unjudged():
    def work():
        reports = [checked(recomputed(change=each))[0] for each in (lambda x: x * x.detach(), REVERSAL)]
        return [(report.verdict, report.not_covered) for report in reports]

    assert run(work, ranks=1) == [("match", ["what Recomputing does around its recomputation"])] * 2


def state_of_torch(engine):
    owners = (torch.autograd.Function.__base__, torch.autograd.Variable, dist.ProcessGroup, torch.ScriptFunction)
    modules = (torch.overrides, sys.modules["torch._dynamo.eval_frame"])
    hooks = [len(each._backward_hooks or ()) for each in engine.module.parameters()]
    return [dict(vars(each)) for each in (*owners, *modules)], torch._C._len_torch_function_stack(), hooks


@pytest.mark.parametrize("ending", ["step", "finish", "error"])
def test_it_leaves_nothing_of_torch_replaced(ending):
    def work():
        engine = engine_for(None, lambda: Host(RIGHT["function"]))
        before = state_of_torch(engine)
        with torch.device("cpu"):  # a mode of the script's, which ends first
            check = ds_gradfix.check(engine, steps=1, deep=True)
        is_replaced = state_of_torch(engine) != before
        if ending == "error":
            with pytest.raises(IndexError):
                engine(batch_for(engine) + 1000)
        check.finish() if ending == "finish" else train(engine)
        return is_replaced, state_of_torch(engine) == before, check.verdict

    assert run(work) == (True, True, "not checked" if ending == "finish" else "match")


def test_the_config_turns_it_on_for_the_first_step_that_counts():
    def work():
        scaling = {"enabled": True, "initial_scale_power": 24, "hysteresis": 1}
        engine = engine_for(
            {**zero(2), "fp16": scaling, "gradfix": {"check": {"deep": True}}}, lambda: Host(RIGHT["plain"])
        )
        check = ds_gradfix.check(engine)
        train(engine, 14)
        return check.verdict, check.report.steps, check.report.depth.step

    verdict, steps, deep_step = run(work)
    assert (verdict, len(steps)) == ("match", 3) and deep_step == steps[0] > 1


def test_a_batch_that_is_not_finite_and_is_dropped_does_not_count():
    def work():
        check = ds_gradfix.check(engine := engine_for(None, lambda: Host(RIGHT["function"])), steps=1, deep=True)
        engine.backward(engine(batch_for(engine)) * torch.inf)
        engine.zero_grad()
        train(engine)
        return check.verdict

    assert run(work, ranks=1) == "match"


def test_two_engines_take_turns():
    def work():
        engines = [engine_for(None, functools.partial(Host, each)) for each in (RIGHT["plain"], FAULTY["gather"][0])]
        checks = [ds_gradfix.check(each, deep=True) for each in engines]
        for _ in range(3):
            train(engines[0]), train(engines[1], 1)
        return [(check.verdict, check.report.depth.step) for check in checks]

    assert run(work) == [("match", 1), ("mismatch", 2)]


def test_an_engine_that_never_trains_keeps_no_other_waiting():
    def work():
        idle, busy = (engine_for(None, lambda: Host(RIGHT["plain"])) for _ in range(2))
        _, check = (ds_gradfix.check(each, deep=True) for each in (idle, busy))
        train(busy, 3)
        return check.verdict, check.report.depth.step, torch._C._len_torch_function_stack()

    assert run(work, ranks=1) == ("match", 2, 0)


def failing_once(function):
    failures = [torch.OutOfMemoryError("as if a GPU were full")]

    def fail(x):
        if failures and dist.get_rank() == 1:
            raise failures.pop()
        return function(x)

    return fail


@pytest.mark.parametrize("where", ["the reserve", "a tangent", "the job's own operation"])
def test_too_little_memory_on_one_rank_ends_only_the_deep_check(where, monkeypatch):
    """The failures are stand-ins: this machine's memory is not filled."""

    def work():
        change = RIGHT["torchs_gather"]
        wanted = checked(change, deep=False)[2]
        if where == "the reserve" and dist.get_rank() == 1:
            monkeypatch.setattr(memory, "free_and_total", lambda device: (1, 100))
        elif where == "a tangent":
            monkeypatch.setattr(torch.Tensor, "sign", failing_once(torch.Tensor.sign))
        elif where != "the reserve":
            failing = torch.library.custom_op(
                "deep::failing", failing_once(torch.clone), mutates_args=(), schema=SCHEMA
            )
            failing.register_autograd(lambda ctx, gradient: gradient)
            change = lambda model, hidden: RIGHT["torchs_gather"](model, failing(hidden))  # noqa: E731
        report, text, digest = checked(change)
        return report.verdict, text.splitlines()[0], digest == wanted

    reason = f"not checked: the deep check has no verdict: {memory.TOO_LITTLE}"
    assert run(work) == ("not checked", reason, True)


def test_a_collective_that_only_one_rank_follows_hangs_nothing(monkeypatch):
    def change(model, hidden):
        with torch.set_grad_enabled(dist.get_rank() == 0):
            mean = summed(hidden.mean())
        return hidden - mean

    monkeypatch.setattr(collectives, "MEETING_SECONDS", 0.3)
    report = run(lambda: checked(change)[0])
    assert report.verdict == "not checked" and "not all ranks follow the collective at" in report.depth.reason


def test_a_torch_that_lacks_a_name_is_not_checked(monkeypatch):
    assert torch_internals.missing() == ""
    monkeypatch.setattr(torch_internals, "_NEEDED", ("_C._no_such_name",))
    assert "has no torch._C._no_such_name" in run(lambda: checked(RIGHT["plain"])[0], ranks=1).why_not_checked


def test_compiled_code_is_not_covered_and_is_compiled_only_once():
    def work():
        graphs = []
        compiled = torch.compile(
            lambda x, bias: (x + bias).sin() * 2, backend=lambda graph, _: graphs.append(1) or graph
        )
        good, bad = (
            checked(lambda model, hidden, each=each: each(compiled(hidden, model.head.weight[0])))[0]
            for each in (sine(), sine(factor=2))
        )
        return good.verdict, good.not_covered, good.depth.unfollowed, bad.verdict, len(graphs)

    gap = "the backward of compiled code: set TORCHDYNAMO_DISABLE=1 for a deep check"
    assert run(work, ranks=1) == ("match", [gap], 2, "mismatch", 1)


def test_a_hook_on_a_node_is_not_a_mismatch():
    def change(model, hidden):
        (hidden := hidden.sin()).grad_fn.register_hook(lambda gradients, _: (-gradients[0],))
        return hidden

    assert "a hook on a grad_fn" in run(lambda: checked(change)[0], ranks=1).why_not_checked


def test_a_loss_with_a_gradient_penalty_is_not_checked():
    def change(model, hidden):
        (slope,) = torch.autograd.grad(hidden.sin().sum(), hidden, create_graph=True)
        return hidden + slope

    report = run(lambda: checked(change)[0], ranks=1)
    assert report.verdict == "not checked" and "work that it did not see" in report.why_not_checked
