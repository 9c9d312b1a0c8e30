"""Fork ranks from the tests' own process, each onto an emulated device of its own."""

import functools
import importlib
import os

import torch
import torch.distributed as dist
from stand_ins import emulated_cuda
from stand_ins.emulated_cuda import context

from ds_gradfix import activation
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify import trial
from ds_gradfix.verify.fixture import suite_of
from ds_gradfix.verify.ranks import run_ranks

IDLE_LIMIT = 5.0  # the main thread sleeps while autograd's thread for the device works


def preload(framework):
    if may_hold("<0.15.1", installed_version(DEEPSPEED)):  # on import, it joins a path to CUDA_HOME
        importlib.import_module("torch.utils.cpp_extension").CUDA_HOME = os.devnull
    trial.preload(framework, "cuda")


def _on_nccl(work, eager):
    rank, world, store = dist.get_rank(), dist.get_world_size(), dist.distributed_c10d._get_default_store()
    first_group = dist.group.WORLD  # noqa: F841  (kept, or its sockets would close while a peer is still connecting)
    dist.destroy_process_group()
    context.forget()
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    store = dist.PrefixStore("emulated", store)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=world, device_id=device if eager else None)
    emulated_cuda.take_findings()
    return work(device)


def run_emulated_ranks(work, world, eager=False, **options):
    """What `work(device)` returned on each rank. Each has a device of its own, and the default group is "nccl"."""
    return run_ranks(functools.partial(_on_nccl, work, eager), world, **{"idle_limit": IDLE_LIMIT, **options})


def on_emulated_ranks(framework, work, world, plugin=trial.PATCHED, **options):
    """With the framework ready, and the chosen patches on."""

    def prepared(device):
        activation.CHECKS.by_default = plugin.checks
        if plugin.on:
            activation.apply(disable=plugin.disable)
        else:
            activation.revert()
        suite_of(framework).prepare(device)
        return work(device)

    preload(framework)
    return run_emulated_ranks(prepared, world, **options)
