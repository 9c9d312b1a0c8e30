"""The check on DeepSpeed's pipelines, on real ranks."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from check_support import live_graph_nodes, require_check
from torch import nn

import ds_gradfix
from ds_gradfix.checking.judging import weights
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.activity import changed_results
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as models
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import start_engine, zero
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.trial import on_ranks

TIED = Pipeline(models.tied, models.tokens)


def checked(pipeline, plant=lambda engine: None):
    """The report, which the config flag has started, and the digests of the ranks' updates."""

    def work(device):
        engine, layers = dataclasses.replace(pipeline, config={**pipeline.config, "gradfix": {"check": True}}).start()
        plant(engine)
        check = ds_gradfix.check(engine)
        loss = pipeline.train(engine, layers, range(pipeline.steps))
        return check.report, compare(pipeline.rows(layers, loss, device)).digest

    require_check(DEEPSPEED)
    reports, digests = zip(*on_ranks(DEEPSPEED, work, pipeline.stages * pipeline.replicas))
    assert reports.count(reports[0]) == len(reports)
    return reports[0], list(digests)


RIGHT_JOBS = {
    "tied_clipped": dataclasses.replace(TIED, clip=0.05),
    "two_streams_zero1": Pipeline(models.two_streams, replicas=2, config={"zero_optimization": {"stage": 1}}),
    "frozen_stage": Pipeline(models.frozen_first_stage, models.tokens, only_trainable=True),
    "one_stage": Pipeline(models.plain, stages=1, replicas=2),
}


@pytest.mark.parametrize("name", RIGHT_JOBS)
def test_a_right_pipeline_matches_and_keeps_every_bit(name):
    pipeline = RIGHT_JOBS[name]
    report, digests = checked(pipeline)
    assert (report.verdict, report.steps, report.not_covered) == ("match", [1, 2], [])
    assert digests == on_ranks(DEEPSPEED, lambda device: compare(pipeline.run(device)).digest, len(digests))


def test_graphs_do_not_pile_up():
    def work(device):
        pipeline, count = Pipeline(models.two_streams), live_graph_nodes()
        engine, layers = pipeline.start()
        check, counts = ds_gradfix.check(engine, every=1), []
        for step in range(3):
            pipeline.train(engine, layers, range(step, step + 1))
            counts.append(count())
        return check.verdict, counts[2] - counts[0]

    require_check(DEEPSPEED)
    assert on_ranks(DEEPSPEED, work, 2) == [("match", 0)] * 2


def test_a_gradient_that_is_halved_between_the_stages():
    def plant(engine):
        def halve(module, inputs):
            if dist.get_rank() == 1:
                inputs[0].grad_fn.register_hook(lambda gradients, _: tuple(each / 2 for each in gradients))

        engine.module.register_forward_pre_hook(halve)

    report, _ = checked(Pipeline(models.plain), plant)
    assert {(each.stage, round(each.ratio, 3)) for each in report.findings} == {(0, 0.5)}
    assert report.findings[0].cause == "a stage used 0.5 times the gradient that the next stage sent"


def test_a_tensor_that_loses_its_graph_between_the_stages():
    def plant(engine):
        if dist.get_rank() == 1:
            engine.module.register_forward_pre_hook(lambda _, args: ((args[0][0], args[0][1].detach()),), prepend=True)

    report, _ = checked(Pipeline(models.two_streams), plant)
    assert {(each.stage, "without its graph" in each.cause) for each in report.findings} == {(0, True)}


def test_a_tied_weight_that_has_drifted():
    def plant(engine):
        for module in engine.module.tied_modules.values():
            module.weight.data += 0.1 * dist.get_rank()

    report, _ = checked(TIED, plant)
    assert {each.cause for each in report.findings} == {weights.TIED_DIFFER}


def test_stages_that_keep_more_samples_than_the_whole_job_does():
    from ds_gradfix.checking.ledger import samples

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samples, "_MOST_SAMPLES", 40)
        assert checked(TIED)[0].verdict == "match"


class WordsAndPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(8, 4), nn.Embedding(5, 4)

    weight = property(lambda self: self.words.weight)

    def forward(self, ids):
        return self.words(ids) + self.positions(torch.arange(5))


def test_the_idle_copy_of_a_tied_layer_is_neither_untrained_nor_said_to_change_results():
    def work(device):
        from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

        head = TiedLayerSpec("embed", WordsAndPositions, forward_fn=lambda tied, hidden: hidden @ tied.weight.T)
        layers = [TiedLayerSpec("embed", WordsAndPositions), *[LayerSpec(nn.Linear, 4, 4)] * 2, head]
        model = PipelineModule(layers, 2, loss_fn=lambda y, _: y.square().mean(), partition_method="uniform")
        engine, ids = start_engine(model, {**zero(1), "gradient_clipping": 0.01}), torch.arange(15).view(3, 5) % 8
        check = ds_gradfix.check(engine)
        for _ in range(3):
            engine.train_batch(iter([(ids, ids)]))
        return check.verdict, check.audit_findings, "pipeline-tied-norm" in changed_results()

    require_check(DEEPSPEED)
    assert on_ranks(DEEPSPEED, work, 2) == [("match", [], False)] * 2
