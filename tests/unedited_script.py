"""A training script that knows nothing of the plugin. It forks its two ranks, and prints what became of each job.

Usage: unedited_script.py FORM=JSON ..., where FORM is how the config is given and JSON is added to it.
"""

import argparse
import base64
import importlib
import json
import os
import signal
import sys
import tempfile

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import deepspeed
import torch


class AddMask(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x), torch.ones(2)


class UseMask(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs[0]) * inputs[1]


def train(form, extra, folder):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    module = deepspeed.PipelineModule([AddMask(2, 2), UseMask(2, 2)], 2, loss_fn=torch.nn.functional.mse_loss)
    config = {"train_micro_batch_size_per_gpu": 1, **extra}
    path = os.path.join(folder, f"{os.environ['RANK']}.json")
    with open(path, "w") as file:
        file.write("// hjson\n" + json.dumps(config))
    given = {
        "dict": {"config": config},
        "path": {"config": path},
        "base64": {"config": base64.urlsafe_b64encode(json.dumps(config).encode()).decode()},
        "args": {"args": argparse.Namespace(deepspeed_config=path)},
    }[form]
    engine, *_ = deepspeed.initialize(model=module, optimizer=torch.optim.SGD(module.parameters(), 0.1), **given)
    engine.train_batch(iter([(torch.ones(1, 2), torch.ones(1, 2))]))


def run_rank(rank, form, extra, folder):
    signal.alarm(90)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    try:
        train(form, extra, folder)
        outcome = "trained"
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    if rank == 0:
        print("\nRESULT", json.dumps({"outcome": outcome, "loaded": "ds_gradfix" in sys.modules}), flush=True)


if __name__ == "__main__":
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    importlib.import_module("torch._dynamo")
    for form, _, extra in (job.partition("=") for job in sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            children = []
            for rank in range(2):
                children.append(os.fork())
                if children[-1] == 0:
                    try:
                        run_rank(rank, form, json.loads(extra), folder)
                    finally:
                        os._exit(0)
            for child in children:
                os.waitpid(child, 0)
