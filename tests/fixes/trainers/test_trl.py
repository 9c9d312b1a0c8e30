"""TRL's real trainers, with only `"gradfix": true` added to their DeepSpeed config, against plain PyTorch."""

import copy

import pytest
import torch
import trainer_jobs as jobs
from trainer_jobs import TOLERANCE, Job, Reference, run

pytestmark = pytest.mark.slow
BETA, PROMPT, END = 0.5, 2, 2


@pytest.fixture(autouse=True)
def _preloaded():
    trainers = (f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "grpo"))
    jobs.preload(*trainers, "transformers.models.llama.modeling_llama", "peft")


def table(**columns):
    import datasets

    return datasets.Dataset.from_dict(columns)


def trained(trainer, job, reference):
    jobs.with_sgd(trainer).train()
    jobs.assert_ran(trainer.model_wrapped, job)
    return reference.updates_beside(trainer.model)


def sft(job, folder):
    import trl

    model, tokens = jobs.llama(job.lora), jobs.random_tokens()
    reference = Reference(model, jobs.language_loss(tokens))
    trainer = trl.SFTTrainer(
        model,
        args=trl.SFTConfig(**jobs.trainer_options(job, folder)),
        train_dataset=table(input_ids=tokens.tolist()),
        processing_class=jobs.tokenizer(),
    )
    return trained(trainer, job, reference)


def completion_log_probability(model, tokens):
    tokens = torch.nn.functional.pad(tokens, (0, 1), value=END)
    each = model(input_ids=tokens).logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])
    return each[:, PROMPT - 1 :].sum((1, 2))


def dpo(job, folder):
    import trl

    model, chosen, rejected = jobs.llama(), jobs.random_tokens(), jobs.random_tokens(seed=1)  # never with LoRA
    rejected[:, :PROMPT] = chosen[:, :PROMPT]
    frozen = copy.deepcopy(model)

    def margin(model):
        return completion_log_probability(model, chosen) - completion_log_probability(model, rejected)

    at_first = margin(frozen).detach()
    reference = Reference(
        model, lambda model: -torch.nn.functional.logsigmoid(BETA * (margin(model) - at_first)).mean()
    )
    parts = {"prompt": chosen[:, :PROMPT], "chosen": chosen[:, PROMPT:], "rejected": rejected[:, PROMPT:]}
    texts = {name: [jobs.as_text(ids) + " " * (name != "prompt") for ids in rows] for name, rows in parts.items()}
    trainer = trl.DPOTrainer(
        model,
        ref_model=frozen,
        args=trl.DPOConfig(beta=BETA, **jobs.trainer_options(job, folder)),
        train_dataset=table(**texts),
        processing_class=jobs.tokenizer(),
    )
    return trained(trainer, job, reference)


@pytest.mark.parametrize("train", [sft, dpo])
@pytest.mark.parametrize(
    "job", [Job(2, offload=True), Job(3, lora=True, reentrant=False)], ids=["zero2-offload", "zero3"]
)
def test_the_flag_alone_gives_one_processs_update(train, job, tmp_path):
    assert run(train, job, tmp_path)[0].error < TOLERANCE


def grpo(job, folder, **changes):
    """Its samples are random, so there is no reference: each update stands beside itself, for the digest."""
    import trl

    model = jobs.llama()
    reference = Reference(model, jobs.language_loss(jobs.random_tokens()))
    options = jobs.trainer_options(job, folder, num_generations=2, max_completion_length=4, max_steps=jobs.STEPS)
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
        args=trl.GRPOConfig(**options, **changes),
        train_dataset=table(prompt=[jobs.as_text(ids) for ids in jobs.random_tokens()]),
        processing_class=jobs.tokenizer(),
    )
    updates = [(name, got, got) for name, got, _ in trained(trainer, job, reference)]
    assert all(got.any() for _, got, _ in updates)
    return updates


def test_grpo_trains_the_same_whether_or_not_it_gathers_for_generation(tmp_path):
    gathered, sharded = (run(grpo, Job(3), tmp_path, ds3_gather_for_generation=each)[0] for each in (True, False))
    assert gathered.digest == sharded.digest
