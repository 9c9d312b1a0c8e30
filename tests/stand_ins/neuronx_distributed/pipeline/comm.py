"""Part of the stand-in: a transfer is a sum with zeros, whose result, as in torch-xla 2.1, requires no gradient."""

import functools

import torch
import torch.distributed as dist


@functools.lru_cache(maxsize=None)
def neighbours():
    return [dist.new_group([rank, rank + 1]) for rank in range(dist.get_world_size() - 1)]


def all_reduce(tensor, with_next):
    total = tensor.detach().clone()
    dist.all_reduce(total, group=neighbours()[dist.get_rank() - (not with_next)])
    return total


def send(tensor, send_next=True):
    all_reduce(tensor, send_next)


def recv_from(tensor_meta, recv_prev=True):
    return all_reduce(torch.zeros(tensor_meta.shape, dtype=tensor_meta.dtype), not recv_prev)
