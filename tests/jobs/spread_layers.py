"""Layers of which each of two ranks holds a half: experts, and a block under AutoTP.

The reference's version has the rank's own parameters first, in the engine's order, and then those of its peer.
"""

import torch
import torch.distributed as dist
from torch import nn

HEAD = 2


class Experts(nn.Module):
    def __init__(self, width):
        from deepspeed.moe.layer import MoE

        super().__init__()
        torch._dynamo.config.disable = True  # some releases would compile the gate, on each rank
        expert = nn.Linear(width, width)
        expert.weight.data *= 1 + dist.get_rank()
        self.layer = MoE(width, expert, 2, ep_size=2, capacity_factor=2, min_capacity=0, use_rts=False)

    def halves(self):
        return list(self.layer.deepspeed_moe.experts.parameters())

    def forward(self, x):
        return self.layer(x)[0]


class BothExperts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 2, bias=False)
        self.own, self.peers = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        share, choice = nn.functional.linear(x.float(), self.router.weight.float()).softmax(-1).max(-1)
        chosen = self.own(x).where(choice[:, None] == dist.get_rank(), self.peers(x))
        return share.to(chosen.dtype)[:, None] * chosen


class ShardedBlock(nn.Module):
    """Each rank computes one head, with the same weights for a head."""

    def __init__(self, width):
        from deepspeed.module_inject import layers
        from deepspeed.utils import groups

        super().__init__()
        layers.set_autotp_mode(training=True)
        groups._init_tp_mesh_device(tensor_model_parallel_size=2)
        group = groups.get_tensor_model_parallel_group()
        self.per_head = nn.Linear(HEAD, HEAD)
        self.column = layers.LinearLayer(nn.Linear(width, 2 * HEAD), group)
        self.row = layers.LinearAllreduce(nn.Linear(2 * HEAD, width, bias=False), group)

    def halves(self):
        return [*self.column.parameters(), *self.row.parameters()]

    def forward(self, x):
        return self.row(self.per_head(self.column(x)).tanh())


class WholeBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.per_head = nn.Linear(HEAD, HEAD)
        self.halves = nn.ModuleList(
            nn.ModuleList([nn.Linear(width, HEAD), nn.Linear(HEAD, width, bias=False)]) for _ in range(2)
        )

    def forward(self, x):
        return sum(row(self.per_head(column(x)).tanh()) for column, row in self.halves)


# For the engine, and for the reference.
SPREAD_LAYERS = {"experts": (Experts, BothExperts), "autotp": (ShardedBlock, WholeBlock)}


def peers_halves(layer):
    found = []
    for own in layer.halves():
        both = [torch.empty_like(own, dtype=torch.float32) for _ in range(2)]
        dist.all_gather(both, own.detach().float().contiguous())
        found.append(both[1 - dist.get_rank()])
    return found
