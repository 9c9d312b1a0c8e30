"""Describe the GPUs and give them to ranks, also where there are fewer GPUs than ranks."""

from __future__ import annotations

import contextlib
import re
import subprocess
from typing import Any, NamedTuple

from ..fixes import TORCH
from ..registry.releases import installed_version, may_hold

# NCCL refuses two ranks on one GPU only if they claim the same host. As two hosts they must talk through sockets.
_AS_SEPARATE_HOSTS = {"NCCL_NET": "Socket", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
_NCCL_WARNING = re.compile(r"NCCL WARN (.+)")
START_SECONDS = 10.0  # what a rank may take to start CUDA and NCCL, beside others that do so
TALK_LIMIT = 60.0


class Machine(NamedTuple):
    gpus: list[dict[str, Any]]
    versions: dict[str, str | None]  # of the driver, CUDA and NCCL


def describe_machine() -> Machine:
    """Starts CUDA."""
    import torch

    gpus = [
        {"name": gpu.name, "memory_mib": gpu.total_memory >> 20, "capability": f"{gpu.major}.{gpu.minor}"}
        for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    ]
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else None
    return Machine(gpus, {"cuda": torch.version.cuda, "nccl": nccl, "driver": _driver()})


def _driver() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.partition("\n")[0]
    return None


def variables_for(rank: int, world: int, gpus: int) -> dict[str, str]:
    """DeepSpeed takes `LOCAL_RANK` for the index of the device."""
    shared = {**_AS_SEPARATE_HOSTS, "NCCL_HOSTID": f"ds-gradfix-rank-{rank}"} if world > gpus else {}
    return {"LOCAL_RANK": str(rank % gpus), **shared}


def why_not_eager() -> str:
    """Why this torch cannot make its communicators as the group starts, or nothing."""
    version = installed_version(TORCH)
    if may_hold("<2.3", version):
        return f"torch {version} has no device_id"
    return f"torch {version} hangs with device_id" if may_hold(">2.6.0,<2.7.1", version) else ""


def compute() -> float:
    import torch

    return torch.ones(1, device="cuda").item()


def talk() -> None:
    """On each rank: all that fixtures ask of the process group, with no framework and no patch."""
    import torch
    import torch.distributed as dist

    rank, world = dist.get_rank(), dist.get_world_size()
    value = torch.ones(1, device="cuda")
    dist.all_reduce(value, group=dist.new_group(list(range(world))))
    dist.broadcast(value, 0)
    if rank > 0:
        dist.recv(value, rank - 1)
    if rank + 1 < world:
        dist.send(value, rank + 1)
    if value.item() != world:
        raise RuntimeError(f"{world} ones add up to {value.item()}")


def refusal(world: int, gpus: int, transport: str, error: str, output: str) -> str:
    """Why `talk` failed. NCCL gives the cause in its log, and torch's error often lacks it."""
    warning = _NCCL_WARNING.search(output)
    cause = warning.group(1) if warning else " ".join(error.split())
    how = f"{world} rank{'s' * (world > 1)} on {min(world, gpus)} GPU{'s' * (min(world, gpus) > 1)}"
    if transport == "gloo":
        return f"gloo does not run {how}: {cause[:300].rstrip('.')}."
    eager = transport == "eager"
    advice = " Sharing a GPU needs the compute mode Default, and is not supported by NVIDIA." if world > gpus else ""
    return f"NCCL does not run {how}{' with eager communicators' * eager}: {cause[:300].rstrip('.')}.{advice}"
