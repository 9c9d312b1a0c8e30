"""The default check sees the loss under the real Trainer, TRL, accelerate and Lightning."""

import pytest
import torch
import torch.nn.functional as F
import trainer_jobs as jobs
from check_support import check_log, require_check, verdicts_on
from trainer_jobs import Job

from ds_gradfix.checking.session import tell_of_short_jobs
from ds_gradfix.fixes import DEEPSPEED, LIGHTNING
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.lightning import accumulation
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

pytestmark = pytest.mark.slow
TOKENS = jobs.random_tokens()
LABELS = TOKENS.masked_fill(torch.arange(jobs.LENGTH) <= torch.arange(jobs.ROWS)[:, None] % 5, -100)
DATA = [{"input_ids": ids, "labels": labels} for ids, labels in zip(TOKENS, LABELS)]
A_MEAN, MEANS = "; the loss is a mean over all tokens", "mean-of-means: each micro-batch"


def log_of(train, *modules):
    def work(device):
        log = check_log()
        train()
        tell_of_short_jobs()
        return "\n".join(log())

    require_check(DEEPSPEED)
    jobs.preload("transformers.models.llama.modeling_llama", *modules)
    return on_ranks(DEEPSPEED, work, jobs.RANKS, STOCK._replace(checks=True))[0]


def ignore_the_count(trainer):
    trainer.compute_loss = lambda model, inputs, *_, **__: model(**inputs).loss


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        (lambda trainer: None, [A_MEAN]),
        (lambda trainer: setattr(trainer, "model_accepts_loss_kwargs", False), [MEANS]),
        (ignore_the_count, [MEANS, "divide it by the 4 accumulation steps"]),
    ],
    ids=["as_it_is", "no_count", "own_loss"],
)
def test_the_trainer(tmp_path, change, wanted):
    def train():
        import transformers

        arguments = transformers.TrainingArguments(**jobs.trainer_options(Job(), tmp_path))
        change(trainer := transformers.Trainer(jobs.llama(), arguments, train_dataset=DATA))
        jobs.with_sgd(trainer).train()

    log = log_of(train, "transformers.trainer")
    assert [each for each in wanted if each not in log] == [], log


@pytest.mark.parametrize(("counts", "wanted"), [(True, A_MEAN), (False, "mean-of-means: each rank")])
def test_trl(tmp_path, counts, wanted):
    def train():
        import datasets
        import trl

        rows = [ids[: 3 + number % 4].tolist() for number, ids in enumerate(TOKENS)]
        options = jobs.trainer_options(Job(), tmp_path, average_tokens_across_devices=counts)
        data, words = datasets.Dataset.from_dict({"input_ids": rows}), jobs.tokenizer()
        trainer = trl.SFTTrainer(
            jobs.llama(), args=trl.SFTConfig(**options), train_dataset=data, processing_class=words
        )
        jobs.with_sgd(trainer).train()

    assert wanted in log_of(train, "trl.trainer.sft_trainer")


@pytest.mark.parametrize(
    ("labels", "divisor", "wanted"),
    [(TOKENS, 1, A_MEAN), (LABELS, 1, MEANS), (TOKENS, jobs.ACCUMULATION, "gradients are 4 times too small")],
    ids=["even", "uneven", "divided"],
)
def test_accelerate(labels, divisor, wanted):
    def train():
        import accelerate

        choose = accelerate.PartialState._prepare_backend  # stand-in: it has no backend for DeepSpeed on the CPU
        accelerate.PartialState._prepare_backend = lambda state, cpu=False, *rest: choose(state, True, *rest)
        plugin = accelerate.DeepSpeedPlugin(jobs.deepspeed_config(Job(clipping=0.0)), zero3_init_flag=False)
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=jobs.ACCUMULATION)
        model, loader = jobs.llama(), torch.utils.data.DataLoader(list(zip(TOKENS, labels)), jobs.MICRO_BATCH)
        engine, optimizer, loader = accelerator.prepare(model, jobs.sgd(model), loader)
        for ids, targets in loader:
            with accelerator.accumulate(engine):
                loss = engine(input_ids=ids, labels=targets).loss
                accelerator.backward(loss / divisor if divisor > 1 else loss)
                optimizer.step()
                optimizer.zero_grad()

    assert wanted in log_of(train)


@pytest.mark.parametrize(("is_even", "wanted"), [(True, A_MEAN), (False, MEANS)])
def test_lightning(monkeypatch, is_even, wanted):
    def loss(net, batch):
        labels = batch[1].argmax(-1)
        is_left_out = (batch[1][..., 0] > 0) & (torch.arange(len(labels)) > 0) & (not is_even)
        return F.cross_entropy(net(batch[0]), labels.masked_fill(is_left_out, -100))

    monkeypatch.setattr(accumulation, "_loss", loss)
    job = accumulation.LightningJob("lightning.pytorch", batches=6)
    require_check(DEEPSPEED)
    assert (
        wanted
        in verdicts_on(LIGHTNING, Fixture("tokens", "", lambda device: accumulation.train(job, device)), PATCHED)[0]
    )
