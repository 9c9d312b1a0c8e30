"""The collectives that DTensor uses. torch's own would call gloo from C++, past the emulated "nccl"."""

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

_LIBRARY = torch.library.Library("_c10d_functional", "IMPL")


def _group(name):
    return _resolve_process_group(name) if isinstance(name, str) else name


def _operation(name):
    return getattr(dist.ReduceOp, name.upper())


def all_reduce(tensor, operation, group):
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, _operation(operation), _group(group))
    return result


def all_gather_into_tensor(tensor, size, group):
    result = tensor.new_empty(len(tensor) * size, *tensor.shape[1:])
    dist.all_gather_into_tensor(result, tensor.contiguous(), _group(group))
    return result


def reduce_scatter_tensor(tensor, operation, size, group):
    result = tensor.new_empty(len(tensor) // size, *tensor.shape[1:])
    dist.reduce_scatter_tensor(result, tensor.contiguous(), _operation(operation), _group(group))
    return result


def all_to_all_single(tensor, received, sent, group):
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, _group(group))
    return result


def install():
    for function in (all_reduce, all_gather_into_tensor, reduce_scatter_tensor, all_to_all_single):
        _LIBRARY.impl(function.__name__, function, "CUDA")
