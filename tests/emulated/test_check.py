"""On the emulated device the check gives the right verdict, and adds no race and no wait for each micro-batch."""

import pytest
import torch
import torch.distributed as dist

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED, MEGATRON
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models, streams
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.megatron import gpt, jobs
from ds_gradfix.verify.trial import PATCHED
from emulated.fixture_runs import run_of
from emulated.watch import harms, watched

JOBS = {fixture.name: fixture for fixture in streams.FIXTURES}
JOBS["pipeline"] = Fixture(
    "tied", "", lambda device: Pipeline(pipeline_models.tied, pipeline_models.tokens).run(device)
)


def under_the_check(fixture, plant=lambda engine: None):
    """The run, and each rank's report."""

    def work(device):
        import deepspeed

        initialize, checks = deepspeed.initialize, []

        def checking(*args, **kwargs):
            parts = initialize(*args, **kwargs)
            plant(parts[0])
            checks.append(ds_gradfix.check(parts[0], steps=2))
            return parts

        deepspeed.initialize = checking
        return compare(fixture.run(device)), checks[0].verdict, str(checks[0])

    run = watched(DEEPSPEED, work, fixture.ranks, PATCHED)
    assert run.results, run.output
    return run


@pytest.mark.parametrize("name", JOBS)
def test_a_right_deepspeed_job_matches(name):
    plain, checked = run_of(DEEPSPEED, JOBS[name], PATCHED), under_the_check(JOBS[name])
    comparisons, verdicts, reports = zip(*checked.results)
    assert harms(plain, checked, True) == []
    assert comparisons == plain.results
    assert set(verdicts) == {"match"}, reports[0]


def test_a_deepspeed_job_whose_reduction_is_wrong_is_caught():
    def halve_the_average(engine):
        average = engine.optimizer.average_tensor
        engine.optimizer.average_tensor = lambda tensor, *args: average(tensor.div_(2), *args)

    checked = under_the_check(JOBS["zero2_overlap"], halve_the_average)
    assert {verdict for _, verdict, _ in checked.results} == {"mismatch"}


def train_gpt(device, stages, ddp, checks):
    from megatron.core import distributed, optimizer

    config = jobs.start(device, stages)
    config.finalize_model_grads_func = distributed.finalize_model_grads
    stage = dist.get_rank() % stages
    module = gpt._build(config, device, True, stage, stages, None)
    gpt._set_weights(module, stage, True, gpt.NOTHING)
    model = jobs.data_parallel(config, module, **ddp)
    settings = optimizer.OptimizerConfig(lr=0.01, use_distributed_optimizer="use_distributed_optimizer" in ddp)
    stepper = optimizer.get_megatron_optimizer(settings, [model])
    check = checks and ds_gradfix.check([model], stepper, steps=2)
    torch.manual_seed(dist.get_rank() // stages)
    tokens = torch.randint(gpt.VOCABULARY, (jobs.MICRO_BATCHES, jobs.BATCH, jobs.LENGTH)).to(device)
    positions = torch.arange(jobs.LENGTH, device=device).repeat(jobs.BATCH, 1)
    future = (positions[0, None, :] > positions[0, :, None])[None, None]
    for _ in range(2):
        model.zero_grad_buffer()
        stepper.zero_grad()
        jobs.run_schedule([model], lambda chunk, n: chunk(tokens[n], positions, future, labels=tokens[n]))
        stepper.step()
    return [weight.tolist() for weight in model.parameters()], check and (check.verdict, str(check))


@pytest.mark.parametrize(
    ("stages", "ddp"),
    [(2, {}), (1, {"overlap_grad_reduce": True, "use_distributed_optimizer": True})],
    ids=["pipeline", "overlapped shards"],
)
def test_a_right_megatron_job_matches(stages, ddp):
    plain, checked = (
        watched(MEGATRON, lambda device, checks=checks: train_gpt(device, stages, ddp, checks), 2, PATCHED)
        for checks in (False, True)
    )
    assert plain.results and checked.results, plain.output or checked.output
    assert harms(plain, checked, True) == []
    for (wanted, _), (weights, (verdict, report)) in zip(plain.results, checked.results):
        assert weights == wanted
        assert verdict == "match", report
