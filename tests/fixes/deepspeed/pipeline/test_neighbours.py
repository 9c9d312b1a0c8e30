"""The pipeline patches beside trainers that change DeepSpeed, ranks that fail, and checkpoints made without them."""

import contextlib
import functools
import gc
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import assert_right, require
from torch.utils._python_dispatch import TorchDispatchMode

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as m
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.deepspeed.pipeline_models import Layer
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin, on_ranks, run_fixture

pytestmark = pytest.mark.slow
ROTARY = Pipeline(m.rotary)


@pytest.fixture(autouse=True)
def _deepspeed():
    require(DEEPSPEED)


def after(prepare, pipeline):
    """The pipeline's fixture, with something done on each rank first."""
    return pipeline.fixture("changed")._replace(run=lambda device: (prepare(), pipeline.run(device))[1])


def errors_of(work, world=2, plugin=PATCHED, **options):
    """Each rank's error. The ranks stay alive, so none learns of another's failure from its death."""

    def catch(device):
        try:
            work(device)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return ""

    return on_ranks(DEEPSPEED, catch, world, plugin, **options)


def use_own_forward_instruction():
    import deepspeed
    from deepspeed.runtime.pipe import schedule

    class Trainer(deepspeed.PipelineEngine):
        def _exec_forward_pass(self, buffer_id):
            inputs = self.pipe_buffers["inputs"][buffer_id]
            inputs = tuple(tensor.clone() for tensor in inputs) if isinstance(inputs, tuple) else inputs.clone()
            outputs = self.pipe_buffers["outputs"][buffer_id] = deepspeed.DeepSpeedEngine.forward(self, inputs)
            if self.is_last_stage():
                self.loss = self.module.loss_fn(outputs, self.pipe_buffers["labels"][buffer_id])
                self.total_loss = self.loss.detach() + (0 if self.total_loss is None else self.total_loss)

    deepspeed.PipelineEngine._INSTRUCTION_MAP[schedule.ForwardPass] = Trainer._exec_forward_pass
    deepspeed.PipelineEngine = Trainer


@pytest.mark.parametrize("slices", [1, 2])
def test_a_subclass_with_its_own_forward_instruction(slices):
    assert_right(DEEPSPEED, after(use_own_forward_instruction, replace(ROTARY, slices=slices)))


LARGE = Pipeline(lambda: [Layer(), Layer(), Layer()], functools.partial(m.floats, length=1024), stages=3)


def use_a_backward_instruction_that_reads_the_outputs():
    import deepspeed
    from deepspeed.runtime.pipe import schedule

    table = deepspeed.PipelineEngine._INSTRUCTION_MAP
    stock_backward = table[schedule.BackwardPass]

    def backward(engine, buffer_id):
        if engine.is_first_stage():
            (output,) = engine.pipe_buffers["outputs"][buffer_id]
            assert output.is_contiguous() and output.std() > 0
        stock_backward(engine, buffer_id)

    table[schedule.BackwardPass] = backward


def test_a_foreign_instruction_still_sees_the_values_that_were_sent():
    assert_right(DEEPSPEED, after(use_a_backward_instruction_that_reads_the_outputs, LARGE))


def use_a_schedule_that_receives_gradients_early():
    from deepspeed.runtime.pipe import schedule as s

    def steps(self):
        numbers = range(self.micro_batches)
        if self.is_first_stage:
            yield from ([s.LoadMicroBatch(n), s.ForwardPass(n), s.SendActivation(n)] for n in numbers)
            yield [*map(s.RecvGrad, numbers), *map(s.BackwardPass, numbers)]
        else:
            yield from (
                [s.LoadMicroBatch(n), s.RecvActivation(n), s.ForwardPass(n), s.BackwardPass(n)] for n in numbers
            )
            yield list(map(s.SendGrad, numbers))
        yield [s.ReduceTiedGrads(), s.ReduceGrads(), s.OptimizerStep()]

    s.TrainSchedule.steps, s.TrainSchedule.num_pipe_buffers = steps, lambda self: self.micro_batches


@pytest.mark.parametrize("layers", [m.rotary, m.two_streams])
def test_a_replaced_schedule(layers):
    assert_right(DEEPSPEED, after(use_a_schedule_that_receives_gradients_early, Pipeline(layers)))


def test_an_optimizer_attached_after_initialize():
    def attach_later():
        import deepspeed

        initialize = deepspeed.initialize

        def in_two_steps(model, optimizer, config):
            engine, *rest = initialize(model=model, config=config)
            engine._configure_optimizer(lambda parameters: optimizer, list(model.parameters()))
            return engine, *rest

        deepspeed.initialize = in_two_steps

    assert_right(DEEPSPEED, after(attach_later, ROTARY))


def test_an_optimizer_from_the_config_on_a_stage_without_parameters():
    def train(device):
        import deepspeed

        module = deepspeed.PipelineModule([Layer(), torch.sin], 2, loss_fn=m.squared_error, partition_method="uniform")
        optimizer = {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}}
        config = {"train_micro_batch_size_per_gpu": 2, "optimizer": optimizer, **extra}
        engine, *_ = deepspeed.initialize(model=module, model_parameters=list(module.parameters()), config=config)
        return [float(engine.train_batch(iter([m.floats(0)]))) for _ in range(3)]

    for extra in ({}, m.ZERO1):  # noqa: B007
        first, _ = on_ranks(DEEPSPEED, train, 2)
        assert first[0] > first[1] > first[2]


def test_patches_applied_to_a_live_engine():
    def run(device):
        ds_gradfix.revert()
        engine, layers = ROTARY.start()
        ds_gradfix.apply()
        return ROTARY.rows(layers, ROTARY.train(engine, layers, range(2)), device)

    assert_right(DEEPSPEED, ROTARY.fixture("live")._replace(run=run))


def test_a_rival_protocol_is_a_conflict_that_names_its_module():
    def rival(step, engine):
        from deepspeed.runtime.pipe import p2p, schedule

        engine._INSTRUCTION_MAP[schedule.SendGrad] = lambda self, buffer_id: p2p.send(self.loss, self.prev_stage)

    for error in errors_of(replace(ROTARY, with_engine=rival).run):
        assert f"{__name__} has replaced _exec_send_grads" in error


def rank_one_has(plugin):
    def work(device):
        os.environ["DS_GRADFIX_TIMEOUT"] = "0.5"
        if dist.get_rank() == 1:
            ds_gradfix.apply(disable=plugin.disable) if plugin.on else ds_gradfix.revert()
            ROTARY.start()
        else:
            ROTARY.run(device)

    return errors_of(work)[0]


def test_a_rank_without_the_plugin_is_named():
    assert "PeerError: rank 1 did not confirm" in rank_one_has(STOCK)


@pytest.mark.parametrize("patch_id", ["pipeline-clip-norm", "pipeline-boundary"])
def test_a_rank_with_other_patches_is_named(patch_id):
    error = rank_one_has(Plugin(disable=(patch_id,)))
    assert "ranks disagree" in error
    assert "rank 1" in error
    assert patch_id in error


def test_every_stage_learns_why_one_could_not_send():
    layers = lambda: [Layer(), Layer(lambda h: (h, {"cache": object()})), Layer(), Layer()]  # noqa: E731
    errors = errors_of(Pipeline(layers, stages=4).run, world=4)
    assert [error.partition(":")[0] for error in errors] == ["PeerError", "BoundaryError", "PeerError", "PeerError"]
    assert all("stage 1 (rank 1) cannot send output[1]['cache']" in error and "object" in error for error in errors)


def test_a_stage_that_runs_ahead_learns_of_a_failure():
    def fail(hidden):
        raise ArithmeticError("on purpose")

    errors = errors_of(Pipeline(lambda: [Layer(frozen=True), Layer(fail)], accumulation=20).run)
    assert "stage 1 (rank 1) failed with ArithmeticError: on purpose" in errors[0]


def test_a_single_stage_can_go_on_after_an_error():
    def stumble(step, engine):
        with pytest.raises(TypeError):
            engine.train_batch(iter([None]))
        engine.timers.timers.clear()  # DeepSpeed leaves the step's timer running

    assert_right(DEEPSPEED, Pipeline(m.plain, stages=1, with_engine=stumble).fixture("stumble"))


def test_a_module_with_its_own_reentrant_forward_is_refused():
    def bypass():
        import deepspeed

        deepspeed.PipelineModule.forward = lambda self, x: self.activation_checkpoint_func(self.forward_funcs[0], x)

    fixture = after(bypass, Pipeline(lambda: [m.Table(), Layer()], m.tokens, config=m.REENTRANT))
    assert run_fixture(DEEPSPEED, fixture._replace(refusal="leave its layers untrained")).result == "refused"


def test_a_neighbour_that_dies_is_named():
    def die(hidden):
        """As its peers see it. The process stays, or the launcher would report its death first."""
        for path in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                os.set_inheritable(int(path.name), not os.readlink(path).startswith("socket"))
        os.execvp("sleep", ["sleep", "30"])

    verdict = run_fixture(DEEPSPEED, Pipeline(lambda: [Layer(), Layer(die)]).fixture("dies"))
    assert "rank 0 lost its pipeline neighbour, rank 1" in verdict.detail


@pytest.mark.parametrize(
    ("pipeline", "plugin", "message"),
    [
        (
            Pipeline(lambda: [Layer(), lambda h: (h, h), lambda pair: pair[0].relu_() + pair[1], Layer()]),
            PATCHED,
            "shared its memory with another input",
        ),
        (
            Pipeline(
                lambda: [Layer(), Layer(), torch.relu_, Layer()],
                config={"pipeline": {"activation_checkpoint_interval": 2}},
            ),
            PATCHED,
            "changed its input 0 in place",
        ),
        (
            Pipeline(lambda: [m.Table(), Layer()], m.tokens, config=m.REENTRANT),
            Plugin(disable=("pipeline-checkpoint",)),
            "would leave its layers untrained",
        ),
        (
            Pipeline(
                m.tied, m.tokens, before_step=lambda step, layers: 0 in layers and layers[0].requires_grad_(False)
            ),
            PATCHED,
            "frozen on some stages and trainable on others",
        ),
        (
            Pipeline(
                m.frozen_first_stage,
                m.tokens,
                config=m.ZERO1,
                before_step=lambda step, layers: 0 in layers and layers[0].requires_grad_(True),
            ),
            PATCHED,
            "0.weight was frozen when DeepSpeed wrapped the optimizer",
        ),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_what_would_be_silently_wrong_is_refused(pipeline, plugin, message):
    assert run_fixture(DEEPSPEED, pipeline.fixture("refused", refusal=message), plugin).result == "refused"


def resume(pipeline, folder, saves, device):
    engine, layers = pipeline.start()
    if not saves:
        engine.load_checkpoint(folder)
    loss = pipeline.train(engine, layers, range(1) if saves else range(1, 2))
    if saves:
        engine.save_checkpoint(folder)
    return replace(pipeline, steps=1 if saves else 2).rows(layers, loss, device)


@pytest.mark.parametrize(
    ("pipeline", "plugins"),
    [
        *(
            (Pipeline(m.tied, m.tokens, accumulation=1, config=m.ZERO1), order)
            for order in ((PATCHED, STOCK), (STOCK, PATCHED))
        ),
        (Pipeline(m.frozen_first_stage, m.tokens, config=m.ZERO1), (PATCHED, PATCHED)),
    ],
)
def test_checkpoints_resume_with_and_without_the_plugin(pipeline, plugins, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # old releases leave torch.load's default alone
    for saves, plugin in zip((True, False), plugins):
        run = functools.partial(resume, pipeline, str(tmp_path), saves)
        assert_right(DEEPSPEED, pipeline.fixture("resume")._replace(run=run), plugin)


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("slices", [1, 2])
def test_no_value_is_read_on_the_host_for_each_micro_batch(slices):
    def reads(accumulation, device):
        pipeline = Pipeline(m.two_streams, lambda n: m.floats(n, 2 + n % 3), accumulation=accumulation, slices=slices)
        engine, layers = pipeline.start()
        counter = HostReads()
        for name in ("tolist", "numpy"):
            read = getattr(torch.Tensor, name)
            setattr(torch.Tensor, name, lambda x, read=read: (setattr(counter, "count", counter.count + 1), read(x))[1])
        with counter:
            pipeline.train(engine, layers, range(1))
        return counter.count

    few, many = (on_ranks(DEEPSPEED, functools.partial(reads, count), 2 * slices) for count in (2, 12))
    assert few == many


def test_memory_is_flat_over_a_thousand_steps_of_changing_shapes():
    def footprints(device):
        pipeline = Pipeline(m.two_streams, lambda n: m.floats(n, 1 + n * 7 % 199), accumulation=2, rate=0.01)
        engine, layers = pipeline.start()
        sizes = []
        for steps in (range(200), range(200, 1000)):
            pipeline.train(engine, layers, steps)
            engine.timers.timers.clear()  # DeepSpeed keeps a record of each step until it prints
            time.sleep(0.2)  # a thread of gloo's may still hold the loss that DeepSpeed has just broadcast
            gc.collect()
            tensors = sum(isinstance(x, torch.Tensor) for x in gc.get_objects() if type(x).__module__ == "torch")
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            sizes.append((tensors, sys.getallocatedblocks(), resident))
        return sizes

    for early, late in on_ranks(DEEPSPEED, footprints, 2, limit=300):
        tensors, objects, resident = (after - before for before, after in zip(early, late))
        assert tensors == 0
        assert objects < 5000  # the caches of descriptions may be full or empty; a leak of 4 a micro-batch is more
        assert resident < 8 << 20  # 1,600 leaked frames would be 20 MiB
