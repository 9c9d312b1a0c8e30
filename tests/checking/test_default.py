"""The check that nobody has asked for: when it runs, when it stops a job, and what it leaves alone."""

import copy
import functools
import gc
import os
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from audit_support import hook_count
from check_support import check_log
from checked_engines import engine_for, loss_of, run, train, two_groups
from torch import nn

import ds_gradfix
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, WIDTH, Net, sgd, weights_of, zero
from ds_gradfix.verify.trial import STOCK, Plugin

pytestmark = pytest.mark.slow
ON = Plugin(checks=True)
RIGHT = "[ds_gradfix] check: match: 8 parameters in steps"


def said(work, plugin=ON, **options):
    """What the check logs on rank 0. The other ranks must be silent."""

    def logged():
        log = check_log()
        work()
        lines = [log()]
        assert not dist.get_rank() or not log()
        dist.broadcast_object_list(lines)
        return lines[0]

    return run(logged, plugin=plugin, **options)


def same_bits(these, those):
    return all(map(torch.equal, weights_of(these), weights_of(those)))


@pytest.mark.parametrize("config", [{}, {**zero(2), **BF16, "gradient_clipping": 0.01}, zero(3)], ids=str)
def test_one_line_gives_the_verdict_no_bit_changes_and_nothing_remains(config):
    def work():
        train(plain := engine_for({**config, "gradfix": {"check": False}}, optimizer=two_groups), 4)
        before = hook_count(plain), torch.autograd.backward, type(plain).backward, set(vars(plain))
        train(engine := engine_for(config, optimizer=two_groups), 4)
        assert same_bits(engine, plain)
        assert (hook_count(engine), torch.autograd.backward, type(engine).backward, set(vars(engine))) == before

    (line,) = said(work)
    assert line.startswith(f"{RIGHT} 1 to 3") and line.endswith("; the loss itself is not covered")
    assert "tolerance" in line and "\n" not in line


@pytest.mark.parametrize(
    ("flag", "variable", "steps"),
    [
        ({"check": False}, "", None),
        (False, "", None),
        (True, "0", None),
        ({"check": True}, "0", None),
        ({"check": {"steps": 2}}, "", "1 to 2"),
        ({"check": False}, "4", "1 to 4"),
        ({"enabled": False, "check": True}, "", "1 to 3"),
    ],
)
def test_the_flag_and_the_variable(flag, variable, steps):
    def work():
        os.environ["DS_GRADFIX_CHECK"] = variable
        train(engine_for({"gradfix": flag}), 5)

    assert [line.partition(",")[0] for line in said(work, ranks=1)] == [f"{RIGHT} {steps}"] * bool(steps)


def test_with_the_patches_off_there_is_no_check():
    assert said(lambda: train(engine_for()), STOCK._replace(checks=True), ranks=1) == []


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_call_replaces_it(steps_before):
    def work():
        train(engine := engine_for(), steps_before)
        ds_gradfix.check(engine, steps=4)
        train(engine, 5)

    (line,) = said(work)
    assert line.startswith(f"{RIGHT} {steps_before + 1} to {steps_before + 4}")


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_call_on_one_rank_alone_ends_it_and_not_the_job(steps_before):
    def work():
        from ds_gradfix.checking import checkers

        checkers.ROLL_CALL_SECONDS = 0.1
        train(engine := engine_for(zero(2)), steps_before)
        if dist.get_rank():
            ds_gradfix.check(engine)
        train(engine, 4)
        return engine.global_steps

    assert run(work, plugin=ON) == steps_before + 4


@pytest.mark.parametrize(("before", "lines"), [(4, ["1 to 3", "5 to 7"]), (1, ["1 to 4"])])
def test_it_runs_again_after_a_resume(tmp_path, before, lines):
    def work():
        train(engine := engine_for(zero(2)), before)
        engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        train(engine, 4)

    assert [line.partition(",")[0] for line in said(work)] == [f"{RIGHT} {steps}" for steps in lines]


def test_an_optimizer_that_is_attached_late():
    def work():
        engine = engine_for(optimizer=lambda parameters: None)
        engine._configure_optimizer(sgd(engine.module.parameters()), None)
        train(engine)

    assert said(work)[0].startswith(RIGHT)


def test_a_job_that_ends_early_gets_its_line():
    def work():
        train(engine := engine_for(), 2)
        engine.destroy()

    assert said(work, ranks=1)[0].startswith(f"{RIGHT} 1 to 2")


def spoil(engine):
    """As a fault of the framework's would: the sum over the ranks is divided by too little."""
    (engine.optimizer if engine.zero_optimization() else engine).sequence_parallel_size = 2


@pytest.mark.parametrize("config", [{}, zero(2), {**zero(2), **BF16, "gradient_clipping": 100.0}], ids=str)
def test_a_job_that_is_certainly_wrong_stops_before_any_group_is_updated(config):
    def decayed_first(parameters):
        parameters = list(parameters)
        return sgd([{"params": [each for each in parameters if each.dim() == rank]} for rank in (2, 1)])

    def work():
        spoil(engine := engine_for(config, optimizer=decayed_first))
        before = weights_of(engine)
        with pytest.raises(ds_gradfix.MismatchError) as raised:
            train(engine, 1)
        assert all(map(torch.equal, weights_of(engine), before))
        return str(raised.value)

    message = run(work, plugin=ON)
    assert "got 2 times their gradient" in message and "DS_GRADFIX_CHECK=raise=0" in message


def test_a_patch_that_is_bypassed_is_named_when_the_job_stops():
    def work():
        import deepspeed

        deepspeed.init_distributed("gloo")
        deepspeed.DeepSpeedEngine.clip_fp32_gradients = lambda engine: None
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(2)]
        model = deepspeed.PipelineModule(layers, 2, loss_fn=nn.functional.mse_loss, partition_method="uniform")
        engine = engine_for({"gradient_clipping": 0.01}, lambda: model)
        with pytest.raises(ds_gradfix.PatchError) as raised:
            engine.train_batch(iter([torch.ones(2, 3, WIDTH).unbind()] * 2))
        return str(raised.value)

    message = run(work, plugin=ON)
    assert "MISMATCH in step 1" in message and "pipeline-clip-norm, which is not applied" in message


def scale_by_hand(engine):
    def before_step():
        for parameter in engine.parameters():
            parameter.grad.data *= 3

    return before_step


def scale_the_sums(engine):
    def before_step():
        for total in engine.optimizer.averaged_gradients.get(0) or ():
            total.data *= 3

    return before_step


def scale_in_the_optimizer(engine):
    def scale(optimizer, *_):
        for master in optimizer.param_groups[0]["params"]:
            master.grad *= 3

    engine.basic_optimizer.register_step_pre_hook(scale)


def scale_in_a_hook(engine):
    def scale(parameter):
        parameter.grad *= 3

    for parameter in engine.parameters():
        parameter.register_post_accumulate_grad_hook(scale)


def train_locally(engine):
    engine.enable_backward_allreduce = False


def reduce_in_its_own_way(engine):
    engine.allreduce_bucket = lambda bucket, *args, **kwargs: engine.flatten(bucket)


def clip_past_the_config(engine):
    engine.optimizer.clip_grad = 0.001


GO_ON = {
    "by_hand": ({}, scale_by_hand),
    "in_zeros_sums": (zero(2), scale_the_sums),
    "optimizer_hook": (zero(2), scale_in_the_optimizer),
    "accumulation_hook": ({}, scale_in_a_hook),
    "local_steps": ({}, train_locally),
    "own_reduction": ({}, reduce_in_its_own_way),
    "own_clipping": (zero(2), clip_past_the_config),
    "told_to": ({"gradfix": {"check": {"raise": False}}}, spoil),
    "disabled_by_name": ({"gradfix": {"disable": ["zero-cleared-gradients"]}}, spoil),
    "patches_off": ({"gradfix": {"enabled": False, "check": True}}, spoil),
}


@pytest.mark.parametrize("name", GO_ON)
def test_any_other_mismatch_is_logged_and_the_job_goes_on(name):
    config, plant = GO_ON[name]

    def work():
        before_step = plant(engine := engine_for(config))
        train(engine, 4, before_step=before_step or (lambda: None))

    assert "MISMATCH in step 1" in said(work)[0]


def test_an_optimizer_of_the_scripts_may_be_handed_gradients_that_are_not_finite():
    class Sanitising(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].grad.nan_to_num_(0.0, 0.0, 0.0)
            super().step()

    def work():
        engine = engine_for({**zero(2), "gradient_accumulation_steps": 1}, optimizer=lambda each: Sanitising(each, 0.1))
        engine.backward(loss_of(engine) * float("inf"))
        engine.step()
        train(engine)

    assert said(work)[0].startswith(f"{RIGHT} 2 to 4")


FAILING = {
    "at_the_start": "ledger.samples:Samples.__init__",
    "in_a_hook": "ledger.produced:Produced.book",
    "in_the_audit": "audit.gradients:Gradients.take",
    "in_a_module_hook": "loss.inputs:Inputs._sample",
    "in_the_catalogue": "judging.catalogue:_in_kinds",
    "in_the_step": "ledger.consumed:Consumed.read",
    "before_an_exchange": "judging.evidence:_totals",
    "between_exchanges": "judging.gradients:compare",
    "after_the_update": "judging.step:Judge._judge_update",
    "in_the_report": "judging.step:Judge.enter",
}


@pytest.mark.parametrize("place", FAILING)
def test_a_failure_on_one_rank_ends_the_check_on_all_and_not_the_job(place):
    def fail(*args, **kwargs):
        raise MemoryError("planted")

    def work():
        import pkgutil

        train(plain := engine_for({**zero(2), "gradfix": {"check": False}}, optimizer=two_groups), 2)
        module, _, path = f"ds_gradfix.checking.{FAILING[place]}".partition(":")
        owner, _, name = path.rpartition(".")
        if dist.get_rank():
            setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, fail)
        log, lines = check_log(), [None, None]
        train(engine := engine_for(zero(2), optimizer=two_groups), 2)
        assert same_bits(engine, plain) and hook_count(engine) == hook_count(plain)
        dist.all_gather_object(lines, log())
        return [line for of_rank in lines for line in of_rank]

    (line,) = run(work, plugin=ON)
    assert "the check itself failed with MemoryError: planted" in line


def test_ranks_that_judge_differently_end_the_check_and_not_the_job():
    def work():
        from ds_gradfix.checking.judging.step import Judge

        Judge._is_gross = lambda *_: bool(dist.get_rank())
        log, lines = check_log(), [None, None]
        train(engine_for(zero(2)), 2)
        dist.all_gather_object(lines, log())
        return [line for of_rank in lines for line in of_rank]

    (line,) = run(work, plugin=ON)
    assert "the ranks came to different judgements" in line


@pytest.mark.parametrize("steps", [0, 1])
def test_it_keeps_no_engine_alive_that_the_script_drops(steps):
    def work():
        import deepspeed

        before = torch.autograd.backward, deepspeed.DeepSpeedEngine.backward
        train(engine := engine_for(), steps)
        dropped, kept = weakref.ref(engine), engine.module.stem
        del engine
        gc.collect()
        assert (torch.autograd.backward, deepspeed.DeepSpeedEngine.backward) == before
        return dropped() is None, hook_count(kept)

    assert run(work, ranks=1, plugin=ON) == (True, (0, 0, 0, 0))


@pytest.mark.parametrize("part", ["functions", "modules", "step"])
def test_it_makes_the_compiler_compile_nothing_more(part):
    def graphs(checks):
        compiled = []

        def backend(graph, inputs):
            compiled.append(graph)
            return graph

        torch._dynamo.reset()
        engine = engine_for({"gradfix": {"check": checks}}, model)
        for branch in engine.module.branches.values():
            if part == "functions":
                branch.forward = torch.compile(functools.partial(run_all, *branch), backend=backend, fullgraph=True)
        if part == "modules":
            branches = engine.module.branches
            branches.update(
                {name: torch.compile(each, backend=backend, fullgraph=True) for name, each in branches.items()}
            )

        def step(x):
            engine.backward(engine(x, x, "abcdefghij"))
            engine.step()

        for _ in range(10):
            (torch.compile(step, backend=backend) if part == "step" else step)(torch.ones(3, WIDTH))
        return len(compiled), [weight.tolist() for weight in weights_of(engine)]

    def run_all(first, second, x):
        return second(first(x))

    def model():
        net = Net("abcdefghij")
        net.branches.update({name: nn.Sequential(each, nn.Tanh()) for name, each in net.branches.items()})
        return net

    without, checked = (run(lambda checks=checks: graphs(checks), ranks=1, plugin=ON) for checks in (False, True))
    assert checked == without and without[0] > 0


def test_a_frozen_encoder_keeps_its_fused_path():
    class Encoded(Net):
        def __init__(self):
            super().__init__("")
            self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, batch_first=True).requires_grad_(False)

        def logits(self, x, route):
            with torch.no_grad():
                x = self.encoder.eval()(x[None])[0]
            return super().logits(x, "")

    def work():
        fused, calls = torch._transformer_encoder_layer_fwd, []
        torch._transformer_encoder_layer_fwd = lambda *args: calls.append(1) or fused(*args)
        engine = engine_for(model=Encoded)
        engine.backward(loss_of(engine))
        return len(calls)

    assert run(work, ranks=1, plugin=ON) == 1


def test_a_copy_of_the_model_has_nothing_of_it():
    def work():
        stem = engine_for().module.stem
        return hook_count(stem)[0] > 0, hook_count(copy.deepcopy(stem))[:2], b"ds_gradfix" in pickle.dumps(stem)

    assert run(work, ranks=1, plugin=ON) == (True, (0, 0), False)
