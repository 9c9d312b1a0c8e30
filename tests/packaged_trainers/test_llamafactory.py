"""LLaMA-Factory through `llamafactory-cli train`, with the DeepSpeed configs of its source package."""

import json

import pytest

from packaged_trainers.runs import BATCH, TRAINING_ARGUMENTS, Trainer, rows

SETTINGS = {
    **TRAINING_ARGUMENTS,
    "model_name_or_path": "model",
    "do_train": True,
    "dataset_dir": ".",
    "dataset": "data",
    "template": "empty",
    "overwrite_output_dir": True,
    "save_strategy": "no",
}


@pytest.fixture
def trainer(user):
    return Trainer("llamafactory", user)


def command(trainer, name, **settings):
    return "llamafactory-cli", "train", trainer.write_json(f"{name}.yaml", {**SETTINGS, **settings}).name


def shipped(trainer, name):
    return trainer.packages / "source" / "examples" / "deepspeed" / name


def test_full_fine_tuning_with_its_offload_config_is_mended(trainer):
    trainer.write_json("dataset_info.json", {"data": {"file_name": "data.json"}})
    trainer.write_json("data.json", rows(instruction=0, input=1, output=2))
    config = json.loads(shipped(trainer, "ds_z2_offload_config.json").read_text())
    trainer.write_json("offload.json", {**config, "zero_force_ds_cpu_optimizer": False})  # or SGD becomes Adam
    job = {"stage": "sft", "finetuning_type": "full", "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0}
    trainer.assert_mended(
        command(trainer, "job", **job, deepspeed="offload.json"),
        command(trainer, "one_rank", **job, per_device_train_batch_size=BATCH, gradient_accumulation_steps=1),
        "zero-offload-accumulation",
    )


def test_dpo_with_lora_under_zero3_keeps_its_bits(trainer):
    columns = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
    trainer.write_json("dataset_info.json", {"data": {"file_name": "data.json", "ranking": True, "columns": columns}})
    trainer.write_json("data.json", rows(instruction=0, chosen=1, rejected=2))
    config = str(shipped(trainer, "ds_z3_config.json"))
    trainer.assert_unchanged(command(trainer, "job", stage="dpo", finetuning_type="lora", bf16=True, deepspeed=config))
