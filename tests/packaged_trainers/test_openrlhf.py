"""OpenRLHF through `deepspeed --module`. It builds its config in code, and offers neither SGD nor fp32."""

import pytest
from command_support import free_port

from packaged_trainers.runs import BATCH, STEPS, Trainer, rows

SETTINGS = (
    "--model.model_name_or_path model --data.dataset data.json --data.input_template {} --ckpt.output_dir out "
    f"--train.micro_batch_size 1 --train.batch_size {BATCH} --train.max_epochs {STEPS} --adam.lr 0.02 "
    "--ds.attn_implementation eager --model.gradient_checkpointing_enable"
)
JOBS = {
    "sft": "--ds.zero_stage 2 --data.input_key prompt --data.output_key chosen",
    "dpo": "--ds.zero_stage 3 --data.prompt_key prompt --data.chosen_key chosen --data.rejected_key rejected",
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_that_is_right_keeps_its_bits(user, job):
    trainer = Trainer("openrlhf", user)
    trainer.write_json("data.json", rows(prompt=0, chosen=1, rejected=2))
    launch = f"deepspeed --master_addr 127.0.0.1 --master_port {free_port()} --module openrlhf.cli.train_{job}"
    trainer.assert_unchanged(f"{launch} {SETTINGS} {JOBS[job]}".split())
