"""The check on DeepSpeed's engine, on real ranks: right jobs, planted faults, and what it refuses to judge."""

import functools
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from audit_support import hook_count
from check_support import check_log, live_graph_nodes
from checked_engines import ACCUMULATION, FP16, engine_for, loss_of, run, train, two_groups
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.checkpoint import checkpoint

import _ds_gradfix_boot
import ds_gradfix
from ds_gradfix.checking.judging import causes, weights
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, WIDTH, Net, sgd, weights_of, zero
from ds_gradfix.verify.trial import STOCK, Plugin

RIGHT_JOBS = {
    "zero0_clipped": ({"gradient_clipping": 0.01}, ""),
    "fp16": ({**FP16, "gradient_clipping": 0.01}, ""),
    "zero1_fp32_sums": ({**zero(1), **BF16, "data_types": {"grad_accum_dtype": "fp32"}}, ""),
    "zero2_round_robin": (zero(2, round_robin_gradients=True), ""),
    "zero2_offload_clipped": ({**zero(2, offload=True), **FP16, "gradient_clipping": 0.01}, ""),
    "zero3_clipped": ({**zero(3), **BF16, "gradient_clipping": 0.01}, ""),
    "autocast": ({**zero(2), "torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, ">=0.17.2"),
}


@pytest.mark.parametrize("name", RIGHT_JOBS)
def test_a_right_job_matches_keeps_every_bit_and_is_left_as_it_was(name):
    config, needs = RIGHT_JOBS[name]

    def work():
        train(plain := engine_for(config, optimizer=two_groups), 4)
        before = hook_count(plain), torch.autograd.backward, type(plain).backward
        engine = engine_for(config, optimizer=two_groups)
        check = ds_gradfix.check(engine)
        assert (check.verdict, check.reason) == ("not checked", "no optimizer step has been taken")
        train(engine, 4)
        assert all(map(torch.equal, weights_of(engine), weights_of(plain)))
        assert (hook_count(engine), torch.autograd.backward, type(engine).backward) == before
        assert "grad" not in vars(nn.Parameter)
        return check.verdict, check.report.steps, len(check.report.parameters), check.finished

    assert run(work, needs=needs or ">=0.16.8") == ("match", [1, 2, 3], 8, True)


class Experts(Net):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        torch._dynamo.config.disable = True  # some releases would compile the gate, on each rank
        super().__init__("")
        self.moe = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=2, ep_size=2, min_capacity=0, use_rts=False)

    def logits(self, x, route):
        return self.head(self.moe(self.stem(x))[0])


def test_experts():
    def optimizer(parameters):
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

        return sgd(split({"params": list(parameters), "name": "all"}))

    def work():
        check = ds_gradfix.check(engine := engine_for(zero(2), Experts, optimizer))
        train(engine)
        return check.verdict

    assert run(work) == "match"


def test_sequence_parallel_ranks_are_summed_and_not_averaged():
    def work():
        import deepspeed
        from deepspeed.runtime.sequence_parallel import parallel_state_sp

        parallel_state_sp.initialize_sequence_parallel(2)
        deepspeed.initialize = functools.partial(deepspeed.initialize, mpu=parallel_state_sp)
        check = ds_gradfix.check(engine := engine_for(zero(2)))
        train(engine)
        return engine.sequence_parallel_size, check.verdict

    assert run(work, needs=">=0.17.2") == (2, "match")


def skip_the_reduction(engine):
    engine.buffered_allreduce_fallback = lambda *args, **kwargs: None


def scale_one_gradient(engine, factor=0.5):
    """Of the head's bias, which lies at the end of a flat master copy."""

    def scale(optimizer, args, kwargs):
        optimizer.param_groups[-1]["params"][-1].grad.view(-1)[-WIDTH:] *= factor

    if not engine.zero_optimization() or dist.get_rank() == dist.get_world_size() - 1:
        engine.basic_optimizer.register_step_pre_hook(scale)


def lose_a_micro_batch(engine):
    def reduce(original=engine.allreduce_gradients):
        original() if engine.is_gradient_accumulation_boundary() else engine.module.zero_grad()

    engine.allreduce_gradients = reduce


def move_a_weight(engine, ranks=(0, 1)):
    engine.module.head.bias.data += 0.1 * (dist.get_rank() in ranks)


EVERY_PARAMETER = {name for name, _ in Net().named_parameters()}
PLANTED = {
    "skipped_reduction": ({}, skip_the_reduction, EVERY_PARAMETER, causes.UNEVEN),
    "scaled_weight": ({}, scale_one_gradient, {"head.bias"}, "divided by"),
    "scaled_weight_zero2": (zero(2), scale_one_gradient, {"head.bias"}, "divided by"),
    "lost_micro_batch": ({}, lose_a_micro_batch, EVERY_PARAMETER, "a micro-batch"),
    "drifting_replica": ({}, functools.partial(move_a_weight, ranks=[1]), {"head.bias"}, weights.REPLICAS_DIFFER),
    "stale_master": ({**zero(2), **BF16}, move_a_weight, {"head.bias"}, weights.STALE_BEFORE),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found_and_said_once(name):
    config, plant, spoiled, cause = PLANTED[name]

    def work():
        plant(engine := engine_for(config))
        log, check = check_log(), ds_gradfix.check(engine)
        train(engine, 1)
        assert len(log()) == (dist.get_rank() == 0)
        return check.verdict, check.findings

    verdict, findings = run(work, plugin=Plugin(disable=("engine-written-weights",)))  # which mends a stale master
    assert (verdict, {each.parameter for each in findings}) == ("mismatch", spoiled)
    assert all(each.step == 1 and each.error > 0.01 for each in findings)
    assert cause in findings[0].cause
    if plant is scale_one_gradient:
        assert (findings[0].ratio, findings[0].error) == pytest.approx((0.5, 0.5), rel=1e-4)


@pytest.mark.parametrize(("config", "error"), [({}, 2e-5), (FP16, 6e-3), (BF16, 5e-2)], ids=["fp32", "fp16", "bf16"])
def test_the_smallest_error_that_the_docs_promise(config, error):
    def verdict(factor):
        scale_one_gradient(engine := engine_for({**zero(2), **config}), factor)
        check = ds_gradfix.check(engine)
        train(engine)
        return check.verdict

    assert run(lambda: [verdict(1 + error), verdict(1 + error / 3)]) == ["mismatch", "match"]


def as_if_on(ranks):
    from ds_gradfix.checking.judging import gradients

    tolerance = gradients.tolerance
    gradients.tolerance = lambda evidence, _: tolerance(evidence, ranks)


@pytest.mark.parametrize("clipping", [0.0, 0.01])
@pytest.mark.parametrize(("ranks", "when_right"), [(2, "match"), (256, "match"), (4096, "not checked")])
def test_a_shared_factor_of_five_percent_is_seen_in_bf16_with_the_tolerance_of_any_number_of_ranks(
    ranks, when_right, clipping
):
    def report(factor):
        engine = engine_for({**zero(2), **BF16, "gradient_clipping": clipping})
        engine.basic_optimizer.register_step_pre_hook(lambda inner, *_: scale_all(inner, factor))
        check = ds_gradfix.check(engine)
        train(engine)
        return check.verdict, str(check)

    def scale_all(optimizer, factor):
        optimizer.param_groups[0]["params"][0].grad.mul_(factor)

    right, small, large = run(lambda: as_if_on(ranks) or [report(factor) for factor in (1, 0.95, 1.05)])
    assert (right[0], small[0], large[0]) == (when_right, "mismatch", "mismatch")
    assert ("could be off by 50%" if ranks == 4096 else "(tolerance 0.") in right[1]


class WritesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer, *weight):
        ctx.x, ctx.layer, ctx.extra = x.detach(), layer, len(weight)
        return x @ layer.weight.T

    @staticmethod
    def backward(ctx, gradient):
        weight, own = ctx.layer.weight, gradient.T @ ctx.x
        weight.grad = own if weight.grad is None else weight.grad + own
        return gradient @ weight, None, *[None] * ctx.extra


@pytest.mark.parametrize("is_an_input", [False, True])
def test_a_gradient_that_is_written_past_autograd_is_not_checked(is_an_input):
    class Apart(Net):
        def logits(self, x, route):
            return WritesItsGradient.apply(self.stem(x), self.head, *[self.head.weight] * is_an_input) + self.head.bias

    def work():
        check = ds_gradfix.check(engine := engine_for(model=lambda: Apart("")))
        train(engine)
        return check.verdict, check.reason

    assert run(work) == ("not checked", causes.past_autograd(["head.weight"]))


@pytest.mark.parametrize("clipping", [0.0, 0.01])
@pytest.mark.parametrize("config", [zero(1), zero(2), zero(2, offload=True), zero(3), zero(3, offload=True)], ids=str)
def test_muons_gradients_are_judged_before_its_update(config, clipping):
    def work():
        import deepspeed

        torch._dynamo.config.disable = True  # each rank would compile the update
        optimizer = {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}
        settings = {
            "train_micro_batch_size_per_gpu": 3,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": clipping,
        }
        settings["zero_optimization"] = {**config["zero_optimization"], "reduce_scatter": False}
        torch.manual_seed(0)
        engine = deepspeed.initialize(model=Net(), config={**settings, "optimizer": optimizer})[0]
        check = ds_gradfix.check(engine)
        train(engine)
        return check.verdict, len(check.report.parameters), check.reason

    assert run(work, needs=">=0.19.8") == ("match", 8, "")


def test_a_fault_of_stock_is_sized_and_goes_with_the_patches():
    def work():
        check = ds_gradfix.check(engine := engine_for(FP16))
        train(engine, 2)
        return str(check)

    assert "all 8 parameters got 0.0156 of their gradient" in run(work, 1, STOCK, needs=">=0.18.3,<0.18.5")
    assert run(work, 1).startswith("match: 8 parameters in steps 1 to 2")


def test_raise_stops_all_ranks_before_the_update():
    def work():
        scale_one_gradient(engine := engine_for({**zero(2), "gradfix": {"check": {"raise": True}}}))
        before = weights_of(engine)
        with pytest.raises(ds_gradfix.MismatchError) as raised:
            train(engine)
        assert all(map(torch.equal, weights_of(engine), before))
        return str(raised.value)

    assert "head.bias got 0.5 of its gradient" in run(work)


def test_every_checks_later_steps_tells_the_monitor_and_rests_between():
    def work():
        engine, events = engine_for({"gradfix": {"check": {"steps": 1, "every": 3}}}), []
        engine.monitor = SimpleNamespace(enabled=True, write_events=events.extend)
        check = ds_gradfix.check(engine)
        train(engine, 4)
        assert hook_count(engine.module) == hook_count(engine_for({"gradfix": {"check": False}}).module)
        scale_one_gradient(engine)
        train(engine, 2)
        return check.report.steps, [round(value, 3) for tag, value, _ in events if "gradfix" in tag], check.verdict

    assert run(work, ranks=1) == ([1, 3, 6], [0, 0, 0.5], "mismatch")


def test_the_variable_checks_a_job_without_the_patches():
    def work():
        os.environ.update(DS_GRADFIX="0", DS_GRADFIX_CHECK="2", DS_GRADFIX_STRICT="1")
        _ds_gradfix_boot.start()
        check = ds_gradfix.check(engine := engine_for({"gradient_accumulation_steps": 1}))
        train(engine)
        return check.verdict, check.report.steps, check.options.raises

    assert run(work, 1, STOCK) == ("match", [1, 2], True)


def test_steps_that_the_loss_scaler_skips_do_not_count():
    def work():
        engine = engine_for({**zero(2), "fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}})
        check = ds_gradfix.check(engine, steps=2)
        train(engine, 1)
        assert (check.verdict, "skipped every step" in check.reason) == ("not checked", True)
        train(engine, 11)
        return check.verdict, len(check.report.steps), check.report.steps[0] > 2

    assert run(work, ranks=1) == ("match", 2, True)


def log_by_hand(engine):
    return [parameter.grad.norm() for parameter in engine.parameters() if parameter.grad is not None]


def clear_where_present(engine):
    for parameter in engine.parameters():
        if parameter.grad is not None:
            parameter.grad = None


@pytest.mark.parametrize("between", [log_by_hand, clear_where_present])
def test_a_read_that_may_be_a_clear_hidden_by_zero3_gets_no_verdict(between):
    def work():
        check = ds_gradfix.check(engine := engine_for({**zero(3), "gradient_accumulation_steps": 1}))
        engine.backward(loss_of(engine))
        between(engine)
        train(engine, 1)
        return check.verdict, "reads .grad between two backward passes" in check.reason

    assert run(work, ranks=1, plugin=STOCK) == ("not checked", True)


def test_queries_and_clipping_by_hand_are_plain_pytorch():
    def work():
        check = ds_gradfix.check(engine := engine_for({"gradient_accumulation_steps": 1}))
        torch.autograd.grad(engine.module.head.bias.square().sum(), engine.module.head.bias)
        train(engine, before_step=lambda: nn.utils.clip_grad_norm_(engine.parameters(), 0.01))
        return check.verdict

    assert run(work) == "match"


def test_the_audit_is_merged_so_that_a_branch_of_one_rank_is_not_named():
    def work():
        engine = engine_for(model=lambda: Net("abc"))
        log, check = check_log(), ds_gradfix.check(engine)
        train(engine, route="ab"[dist.get_rank()])
        assert ["audit: branches.c.weight" in text for text in log()] == [True] * (dist.get_rank() == 0)
        return check.verdict, [finding.parameter for finding in check.audit_findings]

    assert run(work) == ("match", ["branches.c.weight", "branches.c.bias"])


def test_a_gradient_that_pytorchs_own_checkpoint_loses_is_no_mismatch():
    class Recomputed(Net):
        def logits(self, x, route):
            return self.head(checkpoint(self.stem, x, use_reentrant=True))

    def work():
        check = ds_gradfix.check(engine := engine_for(model=lambda: Recomputed("")))
        train(engine)
        return check.verdict, [finding.parameter for finding in check.audit_findings]

    assert run(work, ranks=1) == ("match", ["stem.weight", "stem.bias"])


def test_a_parameter_that_gets_two_gradients_in_one_pass():
    class Repeated(Net):
        def logits(self, x, route):
            hidden = checkpoint(self.stem, x.requires_grad_(), use_reentrant=True)
            return self.head(checkpoint(self.stem, hidden.tanh(), use_reentrant=True))

    def work():
        check = ds_gradfix.check(engine := engine_for(model=lambda: Repeated("")))
        train(engine)
        return check.verdict, check.report.steps

    assert run(work) == ("match", [1, 2, 3])


def test_a_layer_that_is_thawed_after_the_optimizer_has_dropped_it():
    def work():
        net = Net()
        net.stem.requires_grad_(False)
        config = {**zero(2), "gradient_accumulation_steps": 1}  # some releases lose micro-batches too
        check = ds_gradfix.check(engine := engine_for(config, lambda: net))
        net.stem.requires_grad_(True)
        train(engine, 1)
        return [(each.parameter, each.cause) for each in check.findings]

    assert run(work, 1, STOCK) == [("stem.weight", causes.THAWED), ("stem.bias", causes.THAWED)]


def test_an_unknown_optimizer_is_not_checked():
    def work():
        engine = engine_for(zero(2))
        engine.optimizer.__class__ = type("HomeMade", (type(engine.optimizer),), {})
        check = ds_gradfix.check(engine)
        train(engine)
        return check.verdict, check.reason

    assert run(work) == ("not checked", "the optimizer is a HomeMade, whose layout is not known")


def test_a_check_on_one_rank_alone_gives_up_and_the_job_goes_on():
    def work():
        from ds_gradfix.checking import checkers

        checkers.ROLL_CALL_SECONDS, engine = 0.1, engine_for()
        check = ds_gradfix.check(engine) if dist.get_rank() else None
        train(engine)
        assert check is None or (check.verdict, "only 1 of 2 ranks" in check.reason) == ("not checked", True)
        return engine.global_steps

    assert run(work) == 3


def test_a_step_that_began_before_the_check_is_not_judged():
    def work():
        engine = engine_for()
        engine.backward(loss_of(engine)), engine.step()
        check = ds_gradfix.check(engine)
        train(engine, 2)
        return check.verdict, check.report.steps, check.report.not_covered

    assert run(work, ranks=1) == ("match", [2], ["step 1: the check was started in the middle of a step"])


@pytest.mark.parametrize("is_direct", [False, True])
def test_no_graph_outlives_its_step(is_direct):
    def work():
        engine, count = engine_for(zero(1)), live_graph_nodes()
        check = ds_gradfix.check(engine, every=1)
        for _ in range(2 * ACCUMULATION):
            loss = loss_of(engine)
            loss.backward() if is_direct else engine.backward(loss)
            engine.step()
        held_by_the_script = count()
        del loss
        return check.report.steps, held_by_the_script > 0, count()

    assert run(work, ranks=1, needs=">=0.18.3" if is_direct else ">=0.16.8") == ([1, 2], True, 0)


class Allocations(TorchDispatchMode):
    """Counts the elements of all new tensors."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not any(each.alias_info for each in function._schema.returns):
            self.elements += sum(each.numel() for each in tree_flatten(result)[0] if torch.is_tensor(each))
        return result


def test_memory_and_traffic_follow_the_number_of_tensors_and_collectives_follow_neither():
    def cost(layers, width):
        """What the check adds to a step: allocated elements, collectives, and their elements."""
        model = functools.partial(nn.Sequential, *(nn.Linear(width, width) for _ in range(layers)))
        engine, costs = engine_for({"gradient_clipping": 1.0}, model), []
        ds_gradfix.check(engine, steps=2)
        for _ in range(3):
            sent.clear()
            with Allocations() as allocations:
                for _ in range(ACCUMULATION):
                    engine.backward(engine(torch.ones(1, width)).sum()), engine.step()
            costs.append(torch.tensor([allocations.elements, len(sent), sum(sent)]))
        return (costs[1] - costs[2]).tolist()

    def work():
        all_reduce = dist.all_reduce
        dist.all_reduce = lambda tensor, *a, **k: sent.append(tensor.numel()) or all_reduce(tensor, *a, **k)
        return cost(2, 64), cost(2, 256), cost(4, 64)

    sent = []
    small, wide, deep = run(work)
    assert wide == small
    assert deep[1] == small[1] == 8 and deep[2] > small[2]


@pytest.mark.parametrize("spoils", [False, True])
def test_a_job_with_too_many_tensors_for_all_samples_and_the_audit(spoils):
    def work():
        from ds_gradfix.checking import ledger

        ledger.samples._MOST_SAMPLES, ledger.MOST_AUDITED = 20, 4
        engine = engine_for(zero(2))
        spoils and scale_one_gradient(engine)
        check = ds_gradfix.check(engine)
        assert check._ledger.samples.length == 4 * (4 + 1)
        train(engine)
        return {each.parameter for each in check.findings}, check.report.steps, check.report.not_covered

    found, steps, (gap,) = run(work)
    assert (found, steps) == ({"head.bias"} if spoils else set(), [1, 2, 3]) and "ds_gradfix.audit" in gap


def test_a_value_that_many_ranks_have_is_sent_once():
    def work():
        from ds_gradfix.checking.checkers import Checkers

        sent, all_reduce = [], dist.all_reduce
        dist.all_reduce = lambda tensor, *a, **k: sent.append(tensor.numel()) or all_reduce(tensor, *a, **k)
        checkers = Checkers(None, "test")
        pooled = checkers.pool([list(range(1000)), min(dist.get_rank(), 1)])
        return [(str(each.value)[:2], *each[1:]) for each in pooled], sum(sent), checkers.pool([])

    (_, on_two, _), (pooled, on_five, nothing) = run(work, 2), run(work, 5)
    assert (sorted(pooled), nothing, on_five) == ([("0", 1, 0), ("1", 4, 1), ("[0", 5, 0)], [], on_two)
