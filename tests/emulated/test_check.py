"""On the emulated device the check gives the right verdict, and adds no race and no wait for each micro-batch."""

import pytest
from deep_cases import FAULTY, RIGHT
from deep_support import checked as trained_and_checked

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED, MEGATRON
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models, streams
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, zero
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.megatron.checked import SHAPES, trained_weights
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


def test_the_deep_check_gives_the_same_verdicts_as_on_the_cpu_and_adds_no_race():
    right = [RIGHT[name] for name in ("attention_with_dropout", "kernel", "gather_function", "reentrant_checkpoint")]
    faulty = [FAULTY[name][0] for name in ("in_a_reentrant_checkpoint", "gather")]

    def run(deep):
        config = {**zero(3), **BF16}
        found = watched(
            DEEPSPEED, lambda _: [trained_and_checked(each, config, deep) for each in right + faulty], 2, PATCHED
        )
        assert found.results, found.output
        return found

    plain, deep = run(False), run(True)
    assert [report.verdict for report, _, _ in deep.results[0]] == ["match"] * 4 + ["mismatch"] * 2, deep.results[0]
    assert [digest for *_, digest in deep.results[0]] == [digest for *_, digest in plain.results[0]]
    assert deep.races <= plain.races


def test_a_deepspeed_job_whose_reduction_is_wrong_is_caught():
    def halve_the_average(engine):
        average = engine.optimizer.average_tensor
        engine.optimizer.average_tensor = lambda tensor, *args: average(tensor.div_(2), *args)

    checked = under_the_check(JOBS["zero2_overlap"], halve_the_average)
    assert {verdict for _, verdict, _ in checked.results} == {"mismatch"}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_right_megatron_job_matches(shape):
    def run(is_checked):
        work = lambda device: [each.tolist() for each in trained_weights(device, is_checked, **shape).values()]  # noqa: E731
        return watched(MEGATRON, work, 2, PATCHED)

    plain, checked = run(False), run(True)
    assert plain.results and checked.results, plain.output or checked.output
    assert harms(plain, checked, True) == []
    assert checked.results == plain.results
