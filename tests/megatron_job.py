"""A whole job on Megatron-Core's DDP as data, and how to run it beside single-process PyTorch."""

import contextlib
import copy
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_gradfix.verify.compare import Comparison, compare
from ds_gradfix.verify.fixtures.megatron import jobs

WIDTH = 5  # odd, so that buckets need padding


@dataclass(frozen=True)
class Net:
    layers: int
    route: tuple  # the layers that run, in order; one may be absent or repeated
    frozen: frozenset = frozenset()
    checkpointed: frozenset = frozenset()
    experts: frozenset = frozenset()
    tied: bool = False  # the first and the last layer


@dataclass(frozen=True)
class Step:
    nets: tuple = (0,)  # several share one backward pass
    clearing: str = "before"  # or "after", "all" (every net's), "by hand", "never"
    micro_batches: int = 1
    no_sync: str = "but last"  # or "never", "always" (then start_grad_sync)
    detour: str = ""  # "all skip", "one skips", "one reverses", "one idles"
    mishap: str = ""  # before the real batch: "raises", "raises in no_sync", "dropped"
    toggle: int = -1  # a layer to freeze or thaw


@dataclass(frozen=True)
class Job:
    ranks: int
    options: dict
    nets: tuple
    steps: tuple


class Outcome(NamedTuple):
    comparison: Comparison
    overlap: list  # for each step, the reductions under way at each gradient, summed


class Interrupted(Exception):
    pass


def interrupt(gradient):
    raise Interrupted


def build(net):
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(net.layers))
    if net.tied:
        layers[-1].weight = layers[0].weight
    for index in net.frozen:
        layers[index].requires_grad_(False)
    return layers


def route_of(net, step, position, rank):
    odd_one = rank == position
    if step.detour == "one idles" and odd_one:
        return ()
    if step.detour == "all skip" or (step.detour == "one skips" and odd_one):
        return net.route[1:]
    return net.route[::-1] if step.detour == "one reverses" and odd_one else net.route


def loss_of(job, step, modules, seed, rank, raises=False):
    total = 0
    for position, number in enumerate(step.nets):
        net, generator = job.nets[number], torch.Generator().manual_seed(10 * seed + rank)
        x = torch.randn(2, WIDTH, generator=generator).requires_grad_()
        route = route_of(net, step, position, rank)
        for place, index in enumerate(route):
            layer = modules[number][index]
            x = (checkpoint(layer, x, use_reentrant=True) if index in net.checkpointed else layer(x)).tanh()
            if raises and place == len(route) // 2:
                x.register_hook(interrupt)
        total = total + jobs.loss(x)
    return total


def own_part(model, weight, gradient):
    """Under the distributed optimizer, a rank gets the sum for its own part of each bucket only."""
    group = model.param_to_bucket_group.get(weight)
    if group is None or not model.ddp_config.use_distributed_optimizer:
        return gradient
    shard = group.param_to_bucket[weight].grad_data.chunk(dist.get_world_size())[dist.get_rank()]
    start = shard.storage_offset() - weight.main_grad.storage_offset()
    return gradient.flatten()[max(start, 0) : max(start + len(shard), 0)]


class Run:
    def __init__(self, job, device):
        config = jobs.start(device)
        torch.manual_seed(0)
        self.job, self.modules = job, [build(net) for net in job.nets]
        self.twins = copy.deepcopy(self.modules)
        self.rows, self.overlap = [("at least one", torch.ones(()), torch.ones(()))], []
        for net, module in zip(job.nets, self.modules):
            for weight in (weight for index in net.experts for weight in module[index].parameters()):
                weight.allreduce = False
        self.models = [jobs.data_parallel(config, module, **job.options) for module in self.modules]
        for weight in (weight for module in self.modules for weight in module.parameters() if weight.requires_grad):
            weight.register_hook(self.note_overlap)

    def note_overlap(self, gradient):
        groups = [group for m in self.models for group in m.bucket_groups + m.expert_parallel_bucket_groups]
        self.overlap[-1] += sum(group.grad_reduce_handle is not None for group in groups)

    def clear(self, numbers, by_hand=False):
        for number in numbers:
            self.twins[number].zero_grad()
            self.modules[number].zero_grad()
            if by_hand:
                for weight in self.models[number].param_to_bucket_group:
                    weight.main_grad.zero_()
            else:
                self.models[number].zero_grad_buffer()

    def backward(self, step, seed, syncs, raises=False):
        with contextlib.ExitStack() as stack:
            for number in () if syncs else step.nets:
                stack.enter_context(self.models[number].no_sync())
            loss_of(self.job, step, self.modules, seed, dist.get_rank(), raises).backward()

    def train(self, number, step):
        self.overlap.append(0)
        if 0 <= step.toggle < self.job.nets[step.nets[0]].layers:
            for layers in (self.modules[step.nets[0]], self.twins[step.nets[0]]):
                layers[step.toggle].requires_grad_(not layers[step.toggle].bias.requires_grad)
        if step.clearing in ("before", "all", "by hand"):
            self.clear(range(len(self.models)) if step.clearing == "all" else step.nets, step.clearing == "by hand")
        if step.mishap:
            with contextlib.suppress(Interrupted):
                self.backward(step, 999, syncs=step.mishap == "raises", raises=step.mishap != "dropped")
            self.clear(step.nets, step.clearing == "by hand")
        for micro_batch in range(step.micro_batches):
            is_last, seed = micro_batch == step.micro_batches - 1, 10 * number + micro_batch
            self.backward(step, seed, syncs=step.no_sync == "never" or (step.no_sync == "but last" and is_last))
            for rank in range(self.job.ranks):
                (loss_of(self.job, step, self.twins, seed, rank) / self.job.ranks).backward()
        for net in step.nets if step.no_sync == "always" and self.job.options["overlap_grad_reduce"] else ():
            self.models[net].start_grad_sync()
        for net in step.nets:
            self.models[net].finish_grad_sync()
            self.record(number, net)
        if step.clearing == "after":
            self.clear(step.nets)

    def record(self, number, net):
        for (name, weight), twin in zip(self.modules[net].named_parameters(), self.twins[net].parameters()):
            pair = (torch.zeros_like(twin) if g is None else g.clone() for g in (jobs.gradient(weight), twin.grad))
            self.rows.append((f"step {number}, {net}.{name}", *(own_part(self.models[net], weight, g) for g in pair)))


def run(job, device):
    state = Run(job, device)
    for number, step in enumerate(job.steps):
        state.train(number, step)
    return Outcome(compare(state.rows), state.overlap)
