"""ms-swift through `swift sft`, with the DeepSpeed configs that it ships."""

import json

import pytest

from packaged_trainers.runs import BATCH, RANKS, TRAINING_ARGUMENTS, Trainer, rows

SETTINGS = {
    **TRAINING_ARGUMENTS,
    "model": "model",
    "model_type": "llama",
    "template": "dummy",
    "dataset": "data.json",
    "save_only_model": True,
    "dataloader_num_workers": 0,
}


@pytest.fixture
def trainer(user):
    trainer = Trainer("swift", user)
    trainer.write_json("data.json", rows(query=0, response=1))
    return trainer


def command(**settings):
    return "swift", "sft", *(word for name, value in {**SETTINGS, **settings}.items() for word in (f"--{name}", value))


def test_full_fine_tuning_with_zero2_offload_is_mended(trainer):
    config = json.loads((trainer.packages / "swift" / "config" / "zero2_offload.json").read_text())
    trainer.write_json("offload.json", {**config, "zero_force_ds_cpu_optimizer": False})  # or SGD becomes Adam
    job = {"tuner_type": "full", "torch_dtype": "float32", "bf16": False, "fp16": False}
    job.update(optim="sgd", learning_rate=0.1, max_grad_norm=0.0, weight_decay=0.0)
    trainer.assert_mended(
        command(**job, deepspeed="offload.json"),
        command(**job, per_device_train_batch_size=BATCH, gradient_accumulation_steps=1),
        "zero-offload-accumulation",
        NPROC_PER_NODE=RANKS,
    )


def test_lora_under_zero3_keeps_its_bits(trainer):
    job = command(tuner_type="lora", torch_dtype="bfloat16", deepspeed="zero3")
    trainer.assert_unchanged(job, NPROC_PER_NODE=RANKS)
