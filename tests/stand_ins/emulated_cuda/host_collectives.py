"""The arithmetic of NCCL's collectives, done at once by gloo on the memory behind the device's tensors."""

import ctypes

import torch
import torch.distributed as dist

_GATHERS = ("all_gather_single", "all_gather_single_coalesced")
_SCATTERS = ("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced")
_AS_GLOO = ("allreduce", "allgather", "broadcast", "gather", "reduce", "scatter")
NAMES = (*_GATHERS, *_SCATTERS, *_AS_GLOO, "allreduce_coalesced", "all_to_all_single", "alltoall")


def tensors_in(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


def extent(tensor):
    """The bytes from its first element to its last."""
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return elements * tensor.element_size() if tensor.numel() else 0


def on_host(value):
    """The same memory, as CPU tensors whose use the timeline does not see."""
    if isinstance(value, (list, tuple)):
        return [on_host(item) for item in value]
    if not torch.is_tensor(value):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    memory = (ctypes.c_char * extent(value)).from_address(value.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())


def _pairs(outputs, inputs):
    return zip(tensors_in(outputs), inputs if isinstance(inputs, list) else [inputs])


@torch.no_grad()
def carry_out(gloo, name, arguments):
    arguments = on_host(arguments)
    operation = getattr(arguments[-1], "reduceOp", None)
    averages = operation is not None and operation == dist.ReduceOp.AVG
    if averages:
        operation = arguments[-1].reduceOp = dist.ReduceOp.SUM
    if name in _GATHERS:
        for output, part in _pairs(*arguments[:2]):
            gloo.allgather([list(output.view(gloo.size(), -1))], [part.flatten().clone()]).wait()
    elif name in _SCATTERS:
        for output, parts in _pairs(*arguments[:2]):
            whole = torch.cat([part.flatten() for part in tensors_in(parts)])
            gloo.allreduce([whole], operation).wait()
            output.copy_(whole.view(gloo.size(), -1)[gloo.rank()].view(output.shape))
    elif name == "allreduce_coalesced":
        for tensor in arguments[0]:
            gloo.allreduce([tensor], operation).wait()
    else:
        getattr(gloo, "alltoall_base" if name == "all_to_all_single" else name)(*arguments).wait()
    for tensor in tensors_in(arguments[0]) if averages else ():
        tensor.div_(gloo.size())
