"""The deep check on pipelines, on Megatron-Core's parallel forms, and on known faults that lie inside a model."""

import functools

import pytest
import torch
import torch.distributed as dist
from check_support import require_check
from checked_engines import engine_for, run
from deep_cases import Host, attending_to, gather_function, sine, summed
from deep_support import batch_for, checked, train
from jobs.engines import tensor_parallel_groups
from jobs.strategies import release_is
from stand_ins.fused_accumulation import stand_in_for_fused_accumulation
from support import require
from torch import nn

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED, MEGATRON, TENSOR_PARALLEL
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as models
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, zero
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.deepspeed.sequence import tiled_loss, tiled_mlp
from ds_gradfix.verify.fixtures.megatron import parallel, training
from ds_gradfix.verify.fixtures.megatron.gpt import RECOMPUTE
from ds_gradfix.verify.fixtures.tensor_parallel.shards import shard_of
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

pytestmark = pytest.mark.slow


def assert_whole_match(report):
    assert (report.verdict, report.not_covered) == ("match", []), report
    assert report.depth.covered == report.depth.parameters > 0


def with_a_function(factor, **options):
    layers = lambda: [models.Layer(sine(factor=factor)), *models.plain(3)]  # noqa: E731
    return Pipeline(layers, **options)


def deep_pipeline(pipeline):
    def work(device):
        engine, layers = pipeline.start()
        check = ds_gradfix.check(engine, deep=True)
        return compare(pipeline.rows(layers, pipeline.train(engine, layers, range(2)), device)).digest, check.report

    require_check(DEEPSPEED)
    digests, reports = zip(*on_ranks(DEEPSPEED, work, pipeline.stages * pipeline.replicas * pipeline.slices))
    assert reports.count(reports[0]) == len(reports)
    return list(digests), reports[0]


PIPELINES = {
    "tied": Pipeline(models.tied, models.tokens),
    "two_streams_zero1_bf16": Pipeline(models.two_streams, config={**zero(1), **BF16}),
    "frozen_stage": Pipeline(models.frozen_first_stage, models.tokens, only_trainable=True),
    "checkpointed": with_a_function(1, module_options={"activation_checkpoint_interval": 1}),
    "slices": with_a_function(1, slices=2),
}


@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_a_right_pipeline_matches_and_keeps_every_bit(pipeline):
    digests, report = deep_pipeline(pipeline)
    assert_whole_match(report)
    assert digests == on_ranks(DEEPSPEED, lambda device: compare(pipeline.run(device)).digest, len(digests))


def test_a_wrong_function_in_a_pipelines_first_stage():
    (finding,) = deep_pipeline(with_a_function(2))[1].findings
    assert (finding.parameter, finding.ratio) == ("Sine", pytest.approx(2))


def test_a_collective_without_a_gradient_in_a_pipelines_last_stage():
    def with_engine(step, engine):
        engine.module.forward_funcs[-1].rule = functools.partial(centre, engine.grid.get_data_parallel_group())

    def centre(group, hidden):
        dist.all_reduce(mean := hidden.mean(0), group=group)
        return hidden - mean

    (finding,) = deep_pipeline(Pipeline(models.plain, replicas=2, with_engine=with_engine))[1].findings
    assert finding.of == "slope" and "test_deep_parallel.py" in finding.parameter


def deep_gpt(plugin=PATCHED, is_deep=True, **options):
    def work(device):
        checks, build = [], training.megatron_optimizer

        def checking(job, chunks):
            checks.append(ds_gradfix.check(chunks, optimizer := build(job, chunks), steps=1, deep=is_deep))
            return optimizer

        training.megatron_optimizer = checking
        stand_in_for_fused_accumulation()
        return compare(training.training(**options)(device)).digest, checks[0].report

    require_check(MEGATRON)
    if not may_hold(">=0.13", installed_version(MEGATRON)):
        pytest.skip("older releases of the optimizer need a GPU or Transformer Engine")
    digests, reports = zip(*on_ranks(MEGATRON, work, 2, plugin))
    return digests, reports[0]


GPTS = {
    "tensor": {"run": parallel.TENSOR, "tied": True},
    "sequence_recomputed": {"run": {**parallel.SEQUENCE, **RECOMPUTE}},
    "experts": {"model": parallel.ROUTER_LOSSES, "run": parallel.EXPERT},
    "sequence_and_experts": {"model": parallel.ROUTER_LOSSES, "run": {**parallel.WHOLE_EXPERTS, **parallel.EXPERT}},
    "stages": {"stages": 2, "chunks": 2, "run": {"deallocate_pipeline_outputs": True}},
    "fused_accumulation": {"run": {**parallel.TENSOR, "gradient_accumulation_fusion": True}, "tied": True},
}


@pytest.mark.parametrize("options", GPTS.values(), ids=GPTS)
def test_a_right_megatron_job_matches_and_keeps_every_bit(options):
    digests, report = deep_gpt(**options)
    assert_whole_match(report)
    assert digests == deep_gpt(is_deep=False, **options)[0]


def sum_strided_tensors(chunk):
    """A block of the model's own behind each MLP. Its transposes make what it sums strided."""
    from megatron.core import tensor_parallel

    def block(module, inputs, outputs):
        own = tensor_parallel.copy_to_tensor_model_parallel_region(outputs[0])
        part = (own.transpose(0, 1).contiguous() * (1 + dist.get_rank())).transpose(0, 1)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(part), outputs[1]

    for layer in chunk.decoder.layers if chunk.config.tensor_model_parallel_size > 1 else ():
        layer.mlp.register_forward_hook(block)


def test_it_finds_megatrons_strided_sum():
    if not may_hold("<0.19", installed_version(MEGATRON)):
        pytest.skip("mended in megatron-core 0.19.0")
    stock, patched = (deep_gpt(each, run=parallel.TENSOR, edit=sum_strided_tensors)[1] for each in (STOCK, PATCHED))
    assert any(each.of == "slope" and "ModelParallelRegion" in each.cause for each in stock.findings), stock
    assert_whole_match(patched)


@pytest.mark.parametrize("sums", [True, False])
def test_tensor_parallel_ranks_may_each_have_a_part_of_the_loss(sums):
    """As under sequence parallelism that is written by hand."""

    def work():
        change = attending_to(gather_function(summed if sums else torch.clone))
        check = ds_gradfix.check(engine := tensor_parallel_engine(lambda: Host(change)), steps=1, deep=True)
        train(engine)
        return [each.parameter for each in check.findings if each.of == "slope"]

    assert run(work) == ["Gather"] * (not sums)


def tensor_parallel_engine(model):
    import deepspeed

    deepspeed.initialize = functools.partial(deepspeed.initialize, mpu=tensor_parallel_groups())
    return engine_for(None, model)


TILES = {
    "TiledMLP": lambda model, hidden: tiled_mlp(model.stem, hidden, 3),
    "SequenceTiledCompute": lambda model, hidden: hidden + tiled_loss(model.stem, hidden, 3, "mean") / 8,
}


@pytest.mark.parametrize("name", TILES)
def test_deepspeeds_sequence_tiles_are_wrong_on_the_releases_that_the_patch_covers(name):
    stock, patched = (run(lambda: checked(TILES[name])[0], 1, each, needs=">=0.17.0") for each in (STOCK, PATCHED))
    is_faulty = release_is("<0.17.3" if name == "TiledMLP" else "<0.17.4")
    assert [each.parameter for each in stock.findings] == [name] * is_faulty
    assert_whole_match(patched)


def test_it_finds_tensor_parallels_gather_under_an_engine():
    class Sharded(Host):
        def __init__(self):
            super().__init__(lambda model, hidden: hidden + model.block(hidden))
            width = self.stem.in_features
            self.block = shard_of(nn.Sequential(nn.Linear(width, width), nn.Tanh()), torch.device("cpu"))

    def work():
        check = ds_gradfix.check(engine := tensor_parallel_engine(Sharded), steps=1, deep=True)
        train(engine, loss=lambda engine: engine(batch_for(engine, replica=0)))
        return check.report

    pytest.importorskip("pkg_resources", reason="tensor_parallel needs setuptools<81")
    require(TENSOR_PARALLEL)
    (finding,) = (each for each in run(work, plugin=STOCK).findings if each.of == "slope")
    assert finding.parameter.startswith("the collective at tensor_parallel/communications.py:")
    assert_whole_match(run(work))
