"""A rehearsal, on the emulator, of the commands for a machine with one GPU. Ranks are new interpreters, as there."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command_support import free_port
from stand_ins.emulated_cuda import GPUS_VARIABLE

from ds_gradfix.verify.fixture import is_installed

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "llama_pipeline.py"


def on_one_gpu(*arguments):
    environment = {**os.environ, GPUS_VARIABLE: "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            return job.communicate(timeout=600)[0], job.returncode
        finally:
            job.send_signal(signal.SIGINT)


def test_verify_writes_a_record(tmp_path):
    path = tmp_path / "gpu.json"
    output, code = on_one_gpu("ds_gradfix", "verify", "--device", "cuda", "--record", path, "zero-failed-backward")
    assert code == 0, output
    record = json.loads(path.read_text())
    assert (record["ok"], record["complete"], record["device"]) == (True, True, "cuda")
    assert ["emulated" in gpu["name"] for gpu in record["hardware"]["gpus"]] == [True]
    assert record["versions"].keys() >= {"ds_gradfix", "python", "torch", "deepspeed", "cuda", "nccl", "driver"}
    assert record["results"]
    for row in record["results"]:
        assert (row["ranks"], row["stock"]["result"] != "ok") == (2, True)
        assert {way: run["result"] for way, run in row["communicators"].items()} == {"lazy": "ok", "eager": "ok"}


@pytest.mark.skipif(not (is_installed("transformers") and is_installed("peft")), reason="needs transformers and peft")
def test_the_example_shares_the_gpu():
    address = "--master_addr", "127.0.0.1", "--master_port", free_port()
    output, code = on_one_gpu("torch.distributed.run", "--nproc_per_node", 2, *address, EXAMPLE, "--steps", 1)
    assert (code, "The gradients match single-process PyTorch (on cuda" in output) == (0, True), output
