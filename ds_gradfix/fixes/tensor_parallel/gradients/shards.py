"""Prepare a new shard for training."""

from __future__ import annotations

import functools
from typing import Any, cast

import torch.distributed as dist
from tensor_parallel.communications import DistributedAllGather, DistributedAllReduce
from tensor_parallel.wrapper import TensorParallelWrapper
from torch import nn

from ....registry import Original
from ....views.tensor_parallel import SplitConfig, SplitLayer, unsharded_name
from .. import seams
from .collectives import Gather, OwnAction, Sum
from .entry import ReducingForward
from .parameters import hook_parameters, record_splits, splits_of
from .peers import HANDSHAKE

_COLLECTIVES = (DistributedAllGather, DistributedAllReduce)
_PLAIN_LAYERS = (nn.Linear, nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd)


def make_trainable_shard(original: Original, *args: Any, **kwargs: Any) -> Any:
    made = original(*args, **kwargs)
    shard = made[0] if isinstance(made, tuple) else made
    wrappers = {name: module for name, module in shard.named_modules() if isinstance(module, TensorParallelWrapper)}
    rules = [actions for wrapper in wrappers.values() for actions in (wrapper.input_actions, wrapper.output_actions)]
    # Shards that run in threads, or that communicate only through the user's own functions, are left as they are.
    if any(isinstance(action, _COLLECTIVES) for actions in rules for action in actions.values()):
        given = seams.MAKE_SHARD.by_name(args, kwargs)
        if (given["rank"], given["world_size"]) == (dist.get_rank(), dist.get_world_size()):
            HANDSHAKE.confirm(None)
            record_splits(shard, given["module"], given["config"])
            _prepare(shard, wrappers, _splits_layer_by_layer(shard, list(wrappers.values()), given["config"]))
    return made


def _splits_layer_by_layer(shard: nn.Module, wrappers: list[SplitLayer], config: SplitConfig) -> bool:
    """Whether, as under the automatic config, each split begins and ends within one layer."""
    layers = [wrapper.tp_wrapped_module for wrapper in wrappers]
    return (
        not config.attr_rules
        and set(layers) == {module for module in shard.modules() if any(splits_of(module).values())}
        and all(isinstance(layer, _PLAIN_LAYERS) and not list(layer.children()) for layer in layers)
        and all(all(splits_of(layer).values()) for layer in layers)
        and all(isinstance(wrapper.output_actions.get(0), _COLLECTIVES) for wrapper in wrappers)
        and not any(isinstance(action, _COLLECTIVES) for each in wrappers for action in each.input_actions.values())
    )


def _prepare(shard: nn.Module, wrappers: dict[str, SplitLayer], layer_by_layer: bool) -> None:
    """If `layer_by_layer`, the collectives divide gradients by the world size; otherwise hooks on the parameters do.

    The first way is preferred: it stays right when a part of the model is called alone, or the loss reads a weight.
    """
    world = dist.get_world_size()
    divisor = world if layer_by_layer else 1
    for name, wrapper in wrappers.items():
        replace = functools.partial(_replacement, module_name=unsharded_name(name), divisor=divisor)
        wrapper.input_actions = {key: replace(action, None) for key, action in wrapper.input_actions.items()}
        features = _feature_dim(wrapper.tp_wrapped_module)
        wrapper.output_actions = {key: replace(action, features) for key, action in wrapper.output_actions.items()}
        if layer_by_layer:
            wrapper.forward = ReducingForward(cast(nn.Module, wrapper), divisor=1)
    hook = functools.partial(hook_parameters, divide=not layer_by_layer)
    hook(shard)
    shard.forward = ReducingForward(shard, world, first=hook)
    # Trainers often skip the head of a transformers model and call its body.
    body = getattr(shard, "base_model", shard)
    if body is not shard and isinstance(body, nn.Module) and hasattr(body, "base_model_prefix"):
        body.forward = ReducingForward(body, world, first=hook)


def _feature_dim(layer: nn.Module) -> int | None:
    if type(layer) in (nn.Linear, nn.Embedding, nn.EmbeddingBag):
        return -1
    return -1 - len(layer.kernel_size) if isinstance(layer, nn.modules.conv._ConvNd) else None


def _replacement(action: Any, fixed_dim: int | None, module_name: str, divisor: int) -> Any:
    if isinstance(action, DistributedAllReduce):
        return Sum(divisor)
    if isinstance(action, DistributedAllGather):
        return Gather(action.dim, divisor, fixed_dim)
    action = action[0] if isinstance(action, tuple) else action
    return OwnAction(action, module_name) if callable(action) else action
