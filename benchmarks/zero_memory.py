"""The peak memory of a ZeRO-2 backward pass, stock and patched, as ranks use more and more different parameters.

Each figure is the growth of the resident set during the pass, on the rank where it is largest. Needs Linux and glibc.
"""

import ctypes
import functools
import os
import re
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import start_engine, zero
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

RANKS, LAYERS, WIDTH, BUCKET, STEPS = 4, 32, 1024, 2 * 1024**2, 3
ALL = list(range(LAYERS))
_M_MMAP_THRESHOLD = -3
# For each job: (rank, step) -> the layers that run.
JOBS = {
    "stock, all layers": (STOCK, lambda rank, step: ALL),
    "patched, all layers": (PATCHED, lambda rank, step: ALL),
    "patched, rank 1 always skips the last layer": (PATCHED, lambda rank, step: ALL[:-1] if rank == 1 else ALL),
    "patched, rank 1 later skips the first layer": (PATCHED, lambda rank, step: ALL[rank == 1 and step > 0 :]),
    "patched, rank 1 later skips the last layer": (PATCHED, lambda rank, step: ALL[:-1] if rank == 1 and step else ALL),
}


class Layers(torch.nn.ModuleList):
    def forward(self, x, route):
        for number in route:
            x = x + self[number](x).tanh()
        return x.square().mean()


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text()).group(1)) / 1024


def peaks(route, device):
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)  # so that a freed tensor leaves the resident set at once
    model = Layers(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in ALL)
    engine, growth = start_engine(model, zero(2, reduce_bucket_size=BUCKET, allgather_bucket_size=BUCKET)), []
    for step in range(STEPS):
        loss = engine(torch.randn(1, WIDTH), route(torch.distributed.get_rank(), step))
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = mebibytes("VmRSS")
        engine.backward(loss)
        growth.append(mebibytes("VmHWM") - before)
        engine.step()
    return growth


def main():
    gradients, bucket = (4 * elements // 1024**2 for elements in (LAYERS * WIDTH**2, BUCKET))
    print(f"{RANKS} gloo ranks, {gradients} MiB of gradients, buckets of {bucket} MiB")
    print(f"{'job':<46}{'first pass':>12}{'later passes':>14}")
    for name, (plugin, route) in JOBS.items():
        by_rank = on_ranks(DEEPSPEED, functools.partial(peaks, route), RANKS, plugin)
        first, *later = map(max, zip(*by_rank))
        print(f"{name:<46}{first:>8.0f} MiB{max(later):>10.0f} MiB", flush=True)
    print(f"deepspeed {installed_version(DEEPSPEED)}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
