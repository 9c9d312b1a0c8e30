"""Hugging Face's real Trainer, with only `"gradfix": true` added to its DeepSpeed config, against plain PyTorch."""

import pytest
import torch
import trainer_jobs as jobs
from support import state_of
from trainer_jobs import TOLERANCE, Job, Reference, run

from ds_gradfix import GradfixError, State
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.ranks import RanksCrashed

pytestmark = pytest.mark.slow
TOKENS = jobs.random_tokens()
LABELS = TOKENS.masked_fill(torch.arange(jobs.LENGTH) <= torch.arange(jobs.ROWS)[:, None] % 3, -100)  # unequal counts
DATA = [{"input_ids": ids, "labels": labels} for ids, labels in zip(TOKENS, LABELS)]
LOSS = jobs.language_loss(TOKENS, LABELS)


@pytest.fixture(autouse=True)
def _preloaded():
    jobs.preload("transformers.trainer", "transformers.models.llama.modeling_llama", "peft")


def trainer_of(model, job, folder, **changes):
    import transformers

    arguments = transformers.TrainingArguments(**jobs.trainer_options(job, folder, **changes))
    return jobs.with_sgd(transformers.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA))


def train(job, folder, max_norm=None, resume=None, **changes):
    model = jobs.llama(job.lora)
    reference = Reference(model, LOSS, max_norm)
    trainer = trainer_of(model, job, folder, **changes)
    trainer.train(resume_from_checkpoint=resume)
    jobs.assert_ran(trainer.model_wrapped, job)
    rows = reference.updates_beside(model)
    if "eval_strategy" in changes:
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        with torch.no_grad():
            wanted = [float(LOSS(each)) for each in (reference.start, reference.trained)]
        assert [losses[0], losses[-1]] == pytest.approx(wanted, rel=1e-5)
    return rows


@pytest.mark.parametrize(("offload", "fault"), [(False, "zero-accumulation"), (True, "zero-offload-accumulation")])
def test_the_flag_alone_makes_the_trainer_right(offload, fault, tmp_path):
    job = Job(offload=offload)
    (flagged, _), (unpatched, _) = run(train, job, tmp_path), run(train, job._replace(flag=False), tmp_path)
    assert flagged.error < TOLERANCE
    if state_of(fault).state is not State.NOT_NEEDED:
        assert unpatched.error > TOLERANCE
    elif unpatched.error < TOLERANCE:
        assert flagged.digest == unpatched.digest


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("stage", [2, 3])
def test_lora_with_checkpointing_and_evaluation(stage, reentrant, tmp_path):
    evaluation = {
        "eval_strategy": "epoch",
        "eval_on_start": True,
        "per_device_eval_batch_size": jobs.ROWS // jobs.RANKS,
    }
    result, log = run(train, Job(stage, lora=True, reentrant=reentrant), tmp_path, **evaluation)
    assert result.error < TOLERANCE
    assert not [line for line in log if "clip" in line or "drops" in line or "NOT applied" in line]


def test_lora_with_zero3_and_non_reentrant_checkpointing_needs_the_flag(tmp_path):
    if not may_hold(">=0.16.2,<0.19", installed_version(DEEPSPEED)):
        pytest.skip("this release does not crash")
    with pytest.raises(RanksCrashed, match="CheckpointError"):
        run(train, Job(3, lora=True, reentrant=False, flag=False), tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_resumed_run_goes_on_with_its_weights_and_momentum(stage, tmp_path):
    job = Job(stage, lora=True)
    whole, _ = run(train, job, tmp_path, save_strategy="epoch")
    resumed, _ = run(train, job, tmp_path / "again", resume=str(tmp_path / "checkpoint-1"))
    assert max(whole.error, resumed.error) < TOLERANCE


def test_the_flag_alone_keeps_the_optimizer_and_the_scheduler_that_were_given(tmp_path):
    def train_with_own_optimizer():
        import transformers

        model = jobs.llama()
        reference, optimizer = Reference(model, LOSS, None), jobs.sgd(model)
        optimizer.param_groups[0]["lr"] *= 2
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
        options = jobs.trainer_options(Job(offload=True), tmp_path)
        options["deepspeed"].update(optimizer={"type": "AdamW"}, scheduler={"type": "WarmupLR"})
        del options["deepspeed"]["zero_force_ds_cpu_optimizer"]
        arguments = transformers.TrainingArguments(**options)
        trainer = transformers.Trainer(model, arguments, train_dataset=DATA, optimizers=(optimizer, scheduler))
        trainer.train()
        rows = reference.updates_beside(model)
        with pytest.raises(GradfixError, match="an earlier train"):
            trainer.train()
        return rows

    result, log = run(train_with_own_optimizer)
    assert result.error < TOLERANCE
    assert sum("the Trainer keeps the SGD" in line for line in log) == 1


def test_max_grad_norm_clips_where_the_config_says_auto(tmp_path):
    result, log = run(train, Job(), tmp_path, max_norm=0.25, max_grad_norm=0.25)
    assert result.error < TOLERANCE
    assert not [line for line in log if "clip" in line]


@pytest.mark.parametrize("max_grad_norm", [0.25, 0.0])
def test_max_grad_norm_counts_where_the_config_lacks_the_key(max_grad_norm, tmp_path):
    result, log = run(train, Job(clipping=None), tmp_path, max_norm=max_grad_norm, max_grad_norm=max_grad_norm)
    assert result.error < TOLERANCE
    has_default = may_hold(">=0.19.3", installed_version(DEEPSPEED))
    assert sum("max_grad_norm asks" in line for line in log) == bool(max_grad_norm or has_default)
