"""`doctor` on the files and commands of trainers, and on jobs that it cannot judge."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import _ds_gradfix_boot
from ds_gradfix.cli import diagnosis, main

pytest.importorskip("yaml")

OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
AUTO = {**OFFLOAD, "gradient_accumulation_steps": "auto", "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}
FILES = {
    "ds/offload.json": json.dumps(AUTO),
    "jobs/sft.yaml": "stage: sft\ndeepspeed: ds/offload.json\ngradient_accumulation_steps: 4\n",
    "jobs/sft.json": json.dumps({"deepspeed": "ds/offload.json", "gradient_accumulation_steps": 4}),
    "jobs/inline.yaml": json.dumps({"deepspeed": AUTO, "gradient_accumulation_steps": 4}),
    "jobs/swift.yaml": "deepspeed: zero2_offload\ngradient_accumulation_steps: 4\n",
    "jobs/plain.yaml": "stage: sft\n",
    "accelerate.yaml": "deepspeed_config: {deepspeed_config_file: ds/offload.json}",
    "neox/model.yml": '{"pipe-parallel-size": 0, # a comment\n "gradient_accumulation_steps": 4,}',
    "neox/zero.yml": json.dumps(OFFLOAD),
    "neox/half.yml": '{"pipe_parallel_size": 2, "precision": "fp16"}',
    "site/swift/__init__.py": "raise SystemExit('doctor imported it')",
    "site/swift/config/zero2_offload.json": json.dumps(AUTO),
    "lm/megatron/core/__init__.py": "",
    "lm/megatron/core/package_info.py": "MAJOR = 0\nMINOR = 16\nPATCH = 1\n",
    **dict.fromkeys(("train.py", "deepy.py", "lm/pretrain_gpt.py"), ""),
}


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(_ds_gradfix_boot, "started_by_pth", True)
    monkeypatch.setattr(diagnosis, "installed_version", lambda framework: {"deepspeed": "0.18.4"}.get(framework.name))
    monkeypatch.delenv("DS_GRADFIX", raising=False)

    def run(words):
        code = main(["doctor", "--require-covered", *shlex.split(words)])
        return code, " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.mark.parametrize(
    "words",
    [
        "jobs/sft.yaml",
        "jobs/sft.json",
        "jobs/inline.yaml",
        "jobs/swift.yaml",
        "-- llamafactory-cli train jobs/sft.yaml",
        "-- llamafactory-cli train jobs/plain.yaml deepspeed=ds/offload.json gradient_accumulation_steps=3",
        "-- torchrun train.py jobs/sft.yaml",
        "-- swift sft --deepspeed zero2_offload --gradient_accumulation_steps 4",
        "-- deepspeed train.py --bf16 --deepspeed ds/offload.json --gradient_accumulation_steps=4",
        f"-- deepspeed train.py --deepspeed '{json.dumps(AUTO)}' --gradient_accumulation_steps 4",
        "-- accelerate launch --config_file accelerate.yaml train.py --gradient_accumulation_steps 4",
        "-- python deepy.py train.py neox/model.yml neox/zero.yml",
        "-- deepy.py train.py -d neox model zero --wandb_group mine",
    ],
)
def test_it_finds_the_config_and_names_the_certain_fault_first(doctor, monkeypatch, words):
    code, text = doctor(words)
    assert (code, text.startswith("NOT COVERED: zero-offload-accumulation applies")) == (1, True), text
    monkeypatch.setenv("DS_GRADFIX", "1")
    assert doctor(words)[0] == 0


@pytest.mark.parametrize(
    ("words", "certain"),
    [
        ("-- llamafactory-cli train jobs/sft.yaml gradient_accumulation_steps=2", None),
        ("ds/offload.json", False),
        ("-- deepspeed train.py --deepspeed ds/offload.json", False),
    ],
)
def test_it_assumes_no_default_of_a_trainer(doctor, words, certain):
    faults = {fault["patch"]: fault["certain"] for fault in json.loads(doctor(f"--json {words}")[1])["faults"]}
    assert faults.get("zero-offload-accumulation") is certain


def test_the_precision_of_gpt_neox(doctor):
    assert doctor("neox/half.yml")[1].startswith("NOT COVERED: engine-fp16-loss-scale and 1 other fault apply")


def test_it_says_where_the_flag_goes(doctor):
    assert 'add "gradfix": true in ds/offload.json' in doctor("jobs/sft.yaml")[1]
    for not_the_users_own in ("jobs/swift.yaml", "neox/zero.yml"):
        assert "To turn the plugin on, set DS_GRADFIX=1" in doctor(not_the_users_own)[1]


@pytest.mark.parametrize("is_on", ["0", "1"])
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("-- deepspeed train.py --deepspeed --zero_stage 2", "built in code"),
        ("-- deepspeed train.py --zero_stage 2 --optimizer adam", "built in code"),
        ("-- deepspeed --module openrlhf.cli.train_sft --zero_stage 2", "built in code"),
        ("-- llamafactory-cli train jobs/plain.yaml", "built in code"),
        ("-- lm/pretrain_gpt.py --use-megatron-fsdp --fp8-format=hybrid", "uses FSDP and fp8"),
        ("-- lm/pretrain_gpt.py --yaml-cfg job.yaml", "does not read the file of --yaml-cfg"),
        ("""-- train.py --deepspeed '{"compile": {"deepcompile": true}}'""", "uses DeepCompile"),
        ("""-- train.py --deepspeed '{"zero_optimization": {"stage": 2, "zenflow": {}}}'""", "uses ZenFlow"),
        ("""-- train.py --deepspeed '{"zero_optimization": {"offload_param": {"device": "nvme"}}}'""", "uses NVMe"),
    ],
)
def test_it_cannot_tell_and_says_why(doctor, monkeypatch, words, reason, is_on):
    monkeypatch.setenv("DS_GRADFIX", is_on)
    code, text = doctor(words)
    assert (code, text.startswith("CANNOT TELL"), reason in text) == (1, True, True), text
    assert ("Megatron-LM's" in text) == ("pretrain" in words)


def test_a_feature_that_is_turned_off_is_not_held_against_the_job(doctor, monkeypatch):
    monkeypatch.setenv("DS_GRADFIX", "1")
    assert doctor("-- lm/pretrain_gpt.py --cuda-graph-impl none --num-distributed-optimizer-instances=1")[0] == 0


def test_a_certain_fault_goes_before_a_doubt(doctor, tmp_path):
    config = {**OFFLOAD, "gradient_accumulation_steps": 4, "optimizer": {"type": "OneBitAdam"}}
    (tmp_path / "both.json").write_text(json.dumps(config))
    text = doctor("both.json")[1]
    assert text.startswith("NOT COVERED: zero-offload-accumulation") and "uses a 1-bit optimizer" in text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("deepspeed: gone.json", "its deepspeed, gone.json, does not exist"),
        ("deepspeed: zero3", "zero3 is a config of ms-swift"),
        ("deepspeed: ds/offload.json\ngradfix: true", "belongs in the DeepSpeed config"),
        ("deepspeed: ds/offload.json\ngradient_accumulation_steps: [4]", "must be a number"),
        ("pipe_parallel_size: 2\ngradfix: true", "belongs under deepspeed_extra_args"),
    ],
)
def test_a_bad_file(doctor, tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    code, text = doctor("bad.yaml")
    assert (code, message in text) == (2, True), text


@pytest.mark.parametrize("words", [["doctor"], ["doctor", "--all", "--json"]])
def test_output_that_is_cut_off_gives_no_traceback(words):
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run(
        [sys.executable, "-m", "ds_gradfix", *words], stdout=writer, stderr=subprocess.PIPE, timeout=60, check=False
    )
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")
