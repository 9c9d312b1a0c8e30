"""Muon under each of DeepSpeed's wrappers: its updates, the bits of jobs that were right, and its checkpoints."""

import functools

import pytest
import torch
from support import assert_right, require

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, many_backwards_loop, zero
from ds_gradfix.verify.fixtures.deepspeed.half_precision import FP32_SUMS, GROWING_SCALE, STATIC_SCALE
from ds_gradfix.verify.fixtures.deepspeed.muon import CLIPPED, HAS_MUON, HAS_MUON_IN_STAGE3, SHAPES, ZERO3, MuonJob
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks, run_fixture

ZERO3_OFFLOAD = zero(3, offload=True, reduce_scatter=False)
NEVER_CLIPPED = {"gradient_clipping": 1e6}


@pytest.fixture(autouse=True)
def _muon():
    require(DEEPSPEED)
    if not is_release(HAS_MUON):
        pytest.skip("this release has no Muon")


def is_release(releases):
    return may_hold(releases, installed_version(DEEPSPEED))


def fixture_of(job, ranks):
    is_stage3 = job.config.get("zero_optimization", {}).get("stage") == 3
    return job.fixture("variation", "", ranks, HAS_MUON_IN_STAGE3 if is_stage3 else HAS_MUON)


def overflow_once(step, engine):
    """A whole step that is skipped, and in which only one matrix overflows."""
    for _ in range(engine.gradient_accumulation_steps() if step == 1 else 0):
        gradients = [torch.full(shape, 9.0) for shape in (*SHAPES, (8,))]
        gradients[0][0, 0] = torch.inf
        engine.backward(engine(gradients))
        engine.step()


JOBS = {
    "fp16_without_zero": (MuonJob({**GROWING_SCALE, **CLIPPED}), 1),
    "bf16_optimizer": (MuonJob({**FP32_SUMS, **CLIPPED}), 2),
    "three_ranks_in_turn": (MuonJob({**zero(1, round_robin_gradients=True), **CLIPPED}, vector_trains=False), 3),
    "offload": (MuonJob({**zero(2, offload=True), **STATIC_SCALE, **CLIPPED}), 2),
    "changing_scale": (MuonJob({**zero(2), **GROWING_SCALE}, before_step=overflow_once), 2),
    "many_backwards": (MuonJob({**zero(2), "gradient_accumulation_steps": 1}, loop=many_backwards_loop), 1),
    "zero3": (MuonJob({**ZERO3, **GROWING_SCALE}, before_step=overflow_once), 2),
    "zero3_offload": (MuonJob({**ZERO3_OFFLOAD, **CLIPPED}), 2),
}


@pytest.mark.parametrize("name", JOBS)
def test_updates(name):
    if name == "bf16_optimizer" and is_release("==0.19.7"):
        pytest.skip("DeepSpeed refuses it, and names the cause")
    assert_right(DEEPSPEED, fixture_of(*JOBS[name]))


@pytest.mark.parametrize(
    ("config", "ranks", "micro_batches", "right_on"),
    [
        ({**zero(1), **BF16, **NEVER_CLIPPED}, 1, 2, "!=0.19.7"),
        (zero(2, reduce_scatter=False), 2, 2, ">=0.18.3,!=0.19.7"),
        ({**zero(2), **STATIC_SCALE}, 2, 2, ">=0.19.8"),
        ({**ZERO3, **BF16, **NEVER_CLIPPED}, 1, 1, ">=0.18.9,<0.19.8"),
        ({**ZERO3, **BF16, **NEVER_CLIPPED}, 2, 1, ">=0.19.8"),
        ({**zero(2, offload=True), **NEVER_CLIPPED}, 2, 1, ">=0.19.8"),
    ],
)
def test_a_job_that_was_right_keeps_its_bits_and_logs_nothing(config, ranks, micro_batches, right_on):
    def work(device):
        rows = MuonJob(config, micro_batches, is_exact=False).run(device)
        return [got.tolist() for _, got, _ in rows], "zero-muon-update" in ds_gradfix.report()

    if not is_release(right_on):
        pytest.skip("stock is wrong")
    assert on_ranks(DEEPSPEED, work, ranks) == on_ranks(DEEPSPEED, work, ranks, STOCK)


def resume(job, folder, saves, device):
    engine = job.start(device)
    if not saves:
        engine.load_checkpoint(folder)
    rows = job.train(engine, range(1) if saves else range(1, 3))
    if saves:
        engine.save_checkpoint(folder)
    return rows


@pytest.mark.parametrize("config", [zero(2, reduce_scatter=False), {**ZERO3, **NEVER_CLIPPED}], ids=["zero2", "zero3"])
@pytest.mark.parametrize("plugins", [(PATCHED, STOCK), (STOCK, PATCHED)], ids=["to_stock", "from_stock"])
def test_the_momentum_resumes_with_and_without_the_plugin(config, plugins, tmp_path):
    job = MuonJob(config, micro_batches=1)
    is_stage3 = config["zero_optimization"]["stage"] == 3
    if is_release("==0.19.7") and not is_stage3:
        pytest.skip("stock loses momentum in every step")
    ranks = 1 if is_stage3 and is_release("<0.19.8") else 2  # stock gathers unequal shapes there, which gloo cannot
    for saves, plugin in zip((True, False), plugins):
        run = functools.partial(resume, job, str(tmp_path), saves)
        assert_right(DEEPSPEED, fixture_of(job, ranks)._replace(run=run), plugin)


def test_a_momentum_resumes_in_the_unit_of_the_saved_loss_scale(tmp_path):
    job = MuonJob({**zero(1), **GROWING_SCALE})
    for saves in (True, False):
        assert_right(DEEPSPEED, fixture_of(job, 1)._replace(run=functools.partial(resume, job, str(tmp_path), saves)))


def test_a_checkpoint_that_adam_trained_under_zero_init_is_named(tmp_path):
    if not is_release(">=0.18.9,<0.19.7"):
        pytest.skip("zero.Init does not turn Muon off")
    job = MuonJob(ZERO3, micro_batches=1, born_partitioned=True)
    save, load = (functools.partial(resume, job, str(tmp_path), saves) for saves in (True, False))
    assert run_fixture(DEEPSPEED, fixture_of(job, 1)._replace(run=save), STOCK).result == "wrong"
    refused = fixture_of(job, 1)._replace(run=load, refusal="trained by Adam alone")
    assert run_fixture(DEEPSPEED, refused).result == "refused"


def test_the_check_sees_the_gradients_before_they_become_updates():
    def work(device):
        job = MuonJob()
        engine = job.start(device)
        check = ds_gradfix.check(engine, steps=2)
        job.train(engine, range(2))
        return check.finish(), check.verdict

    assert on_ranks(DEEPSPEED, work, 1) == [([], "match")]
