"""The Llama example, as its users start it."""

import os
import signal
import subprocess
import sys

import pytest
from command_support import free_port
from support import CHECKOUT

from ds_gradfix.verify.fixture import is_installed

EXAMPLE = CHECKOUT / "examples" / "llama_pipeline.py"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(is_installed, ["deepspeed", "transformers", "peft"])),
        reason="needs deepspeed, transformers and peft",
    ),
]


def launch(*launcher, **variables):
    address = ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    command = [sys.executable, "-m", *launcher, *address, str(EXAMPLE), "--steps", "2"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            return job.communicate(timeout=400)[0], job.returncode
        finally:
            job.send_signal(signal.SIGINT)  # either launcher then ends its ranks


def test_trains_with_the_flag_under_the_deepspeed_launcher():
    output, code = launch("deepspeed.launcher.runner", "--num_gpus", "2")
    assert (code, "The gradients match single-process PyTorch" in output) == (0, True), output


def test_fails_on_stock_under_torchrun():
    output, code = launch("torch.distributed.run", "--nproc_per_node", "2", DS_GRADFIX="0")
    assert code != 0
    assert any(text in output for text in ("does not require grad", "buffer.grad is not None", "size mismatch")), output
