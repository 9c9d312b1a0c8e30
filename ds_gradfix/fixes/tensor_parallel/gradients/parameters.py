"""Bring the gradients of a shard's parameters to those of the unsharded model."""

from __future__ import annotations

from typing import Callable, Optional

import torch
import torch.distributed as dist
from tensor_parallel.state_actions import Scale, Split
from tensor_parallel.wrapper import TensorParallelWrapper
from torch import nn
from torch.utils.hooks import unserializable_hook

from ....errors import GradfixError
from ....views.tensor_parallel import SplitConfig, StateAction, state_rule, unsharded_name
from .collectives import reduced

Gradient = Optional[torch.Tensor]
# On each module, by parameter name: whether the ranks hold different values. It is part of the shard, and no
# `Field`: it must survive a copy, a pickle and `revert`, and the loading of weights into a shard on the meta device.
_IS_SPLIT = "_gradfix_is_split"


def record_splits(shard: nn.Module, source: nn.Module, config: SplitConfig) -> None:
    whole = dict(source.named_parameters())
    is_split = {}
    for name, parameter in shard.named_parameters():  # a tied weight follows the rule for its first name
        name = unsharded_name(name)
        action = state_rule(config, name)
        is_split[id(parameter)] = action is not None and not _only_copies(action, whole[name])
    for module in shard.modules():
        vars(module)[_IS_SPLIT] = {name: is_split[id(own)] for name, own in module.named_parameters(recurse=False)}


def _only_copies(action: StateAction, whole: torch.Tensor) -> bool:
    if isinstance(action, (Split, Scale)):
        return False
    ones = torch.ones(whole.shape, dtype=whole.dtype)  # the real values may be zeros, which any scale leaves alone
    return all(torch.equal(action(ones.clone(), rank=rank), ones) for rank in range(dist.get_world_size()))


def splits_of(module: nn.Module) -> dict[str, bool]:
    return dict(vars(module).get(_IS_SPLIT, {}))


@unserializable_hook
def _average(grad: Gradient) -> Gradient:
    return None if grad is None else reduced(grad, dist.get_world_size())


@unserializable_hook
def _divide(grad: Gradient) -> Gradient:
    return None if grad is None else grad / dist.get_world_size()


def hook_parameters(module: nn.Module, divide: bool, path: str = "", among_splits: bool = False) -> None:
    """Hook each parameter, once. `divide` says that split ones get gradients `world size` times too large."""
    known = splits_of(module)
    if _IS_SPLIT in vars(module):
        among_splits = among_splits or isinstance(module, TensorParallelWrapper) or any(known.values())
    elif not among_splits and path:  # a module added after sharding, such as an adapter around a split layer
        among_splits = any(any(splits_of(child).values()) for child in module.children())
    for name, parameter in module.named_parameters(recurse=False):
        if name not in known and among_splits:
            if parameter.requires_grad:
                raise GradfixError(
                    f"{path}{name} was added to a split layer after tensor_parallel had sharded the model, so it is "
                    "unknown whether the ranks hold parts or copies of it. Add it before sharding."
                )
        elif not known.get(name):
            _hook_once(parameter, _average)
        elif divide:
            _hook_once(parameter, _divide)
    for name, child in module.named_children():
        hook_parameters(child, divide, f"{path}{name}.", among_splits)


def _hook_once(parameter: nn.Parameter, hook: Callable[[Gradient], Gradient]) -> None:
    if hook in (parameter._backward_hooks or {}).values():
        return
    if parameter.is_floating_point() or parameter.is_complex():
        trainable = parameter.requires_grad
        parameter.requires_grad_(True).register_hook(hook)  # a frozen one may be thawed later
        parameter.requires_grad_(trainable)
