"""What the check takes to set up and to judge a step in a very large job. One process plays rank 0.

The other ranks are simulated: each collective returns what that many equal replicas would give.
"""

from __future__ import annotations

import argparse
import os
import resource
import time
from typing import Any, Callable

os.environ.update(DS_ACCELERATOR="cpu", DS_GRADFIX_CHECK="0", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")

import psutil
import torch
import torch.distributed as dist
from torch import nn

import ds_gradfix
from ds_gradfix.checking import checkers, session
from ds_gradfix.verify.fixtures import deepspeed as suite
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import start_engine


class Many(nn.Module):
    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(tensors))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([expert(x) for expert in self.experts]).square().mean()


def simulate(ranks: int, sent: list[int]) -> None:
    class Simulated(checkers.Checkers):
        def __init__(self, *args: Any) -> None:
            super().__init__(*args)
            self.size = ranks
            self._store.add(f"{self.key}/present", ranks - 1)

        def _all_reduce(self, flats: Any) -> None:
            sent.extend(flat.numel() * flat.element_size() for _, flat in flats)

    session.Checkers = Simulated


def measured(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and by how many MB the process's peak memory then lies above what it held before."""
    before, start = psutil.Process().memory_info().rss / 1024, time.perf_counter()
    work()
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=40_000)
    parser.add_argument("--ranks", type=int, default=1024)
    options = parser.parse_args()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    suite.prepare(torch.device("cpu"))
    engine, sent, checks = start_engine(Many(options.tensors), {}), [], []
    simulate(options.ranks, sent)

    def set_up() -> None:
        checks.append(check := ds_gradfix.check(engine))
        check._judge = session.Judge(check._ledger, check._checkers, check.options)

    def step() -> None:
        engine.backward(engine(torch.randn(3, 16)))
        engine.step()

    print(f"{options.tensors} tensors on {options.ranks} ranks")
    print("set-up: {:.2f} s, {:.0f} MB".format(*measured(set_up)), f"and {sum(sent) / 2**20:.2f} MB sent")
    for number in range(1, 5):
        sent.clear()
        print(f"step {number}: {measured(step)[0]:.2f} s and {sum(sent) / 2**20:.2f} MB sent")
    print(checks[0])


if __name__ == "__main__":
    main()
