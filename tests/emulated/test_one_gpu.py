"""A rehearsal, on the emulator, of the commands for a machine with one GPU."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command_support import free_port
from stand_ins.emulated_cuda import EXCLUSIVE_VARIABLE, GPUS_VARIABLE

from ds_gradfix.verify.fixture import is_installed

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "llama_pipeline.py"


def on_one_gpu(*arguments, **variables):
    environment = {**os.environ, GPUS_VARIABLE: "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            return job.communicate(timeout=600)[0], job.returncode
        finally:
            job.send_signal(signal.SIGINT)


def verify(folder, *ids, **variables):
    path = folder / "gpu.json"
    output, code = on_one_gpu("ds_gradfix", "verify", "--device", "cuda", "--record", path, *ids, **variables)
    return output, code, json.loads(path.read_text())


def test_verify_writes_a_record(tmp_path):
    output, code, record = verify(tmp_path, "zero-failed-backward")
    assert (code, "for itself" in output) == (0, False), output
    assert (record["ok"], record["complete"], record["device"]) == (True, True, "cuda")
    assert ["emulated" in gpu["name"] for gpu in record["hardware"]["gpus"]] == [True]
    assert record["versions"].keys() >= {"ds_gradfix", "python", "torch", "deepspeed", "cuda", "nccl", "driver"}
    assert record["results"]
    for row in record["results"]:
        assert (row["ranks"], row["stock"]["result"] != "ok") == (2, True)
        assert {way: run["result"] for way, run in row["communicators"].items()} == {"lazy": "ok", "eager": "ok"}


def test_where_nccl_will_not_share_the_gpu_one_rank_has_it_and_more_have_gloo(tmp_path):
    ids = "zero-stage3-borrowed-weight", "pipeline-tied-norm", "engine-fp16-scale-growth"
    output, code, record = verify(tmp_path, *ids, **{EXCLUSIVE_VARIABLE: "1"})
    assert (code, "Duplicate GPU" in record["not_verified"]) == (3, True), output
    found = {(min(row["ranks"], 2), row["backend"], row["patched"]["result"]) for row in record["results"]}
    assert found == {(1, "nccl", "ok"), (2, "gloo", "ok")}


def test_a_framework_whose_import_starts_cuda_is_left_to_the_ranks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "from _ds_gradfix_boot.import_hook import when_imported\n"
        "when_imported('deepspeed', lambda: sys.modules['torch'].cuda.get_device_capability())\n"
    )
    search_path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)])
    output, code, _ = verify(tmp_path, "zero-failed-backward", "--communicators", "lazy", PYTHONPATH=search_path)
    assert (code, "Each rank imports deepspeed for itself" in output) == (0, True), output


@pytest.mark.skipif(not (is_installed("transformers") and is_installed("peft")), reason="needs transformers and peft")
def test_the_example_shares_the_gpu():
    address = "--master_addr", "127.0.0.1", "--master_port", free_port()
    output, code = on_one_gpu("torch.distributed.run", "--nproc_per_node", 2, *address, EXAMPLE, "--steps", 1)
    assert (code, "The gradients match single-process PyTorch (on cuda" in output) == (0, True), output
