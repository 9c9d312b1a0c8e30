"""Follow one leaf module through backward.

DeepSpeed reduces a leaf's parameters together, with zeros for the unused ones, so that ranks may use different experts.
Every choice here therefore rests on how the leaf was called, and not on which parameters have a gradient.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence

import torch

from .....containers import found_in, replaced
from .....views.stage3 import Stage3, reduce_buckets_holding
from .....views.zero import replicas_of
from ..outputs import entries_in
from . import PATCH


def _in_a_graph(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_().clone() if tensor.is_floating_point() else tensor


class Leaf:
    def __init__(self, optimizer: Stage3, module: torch.nn.Module) -> None:
        self.params = optimizer.leaf_parameters[module]
        self.awaits_reduction = False
        self._stock_would_crash = False
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._module = module
        # Empty before 0.18.0, where DeepSpeed hooks a leaf's inputs instead, which works whatever the leaf returns.
        self._stock_hooks = {
            handle.id: module._backward_hooks[handle.id]
            for handle in optimizer._leaf_module_hooks
            if handle.id in module._backward_hooks
        }
        for key, hook in self._stock_hooks.items():
            module._backward_hooks[key] = functools.partial(self._unless_too_early, hook)
        self._handles = [module.register_forward_hook(self._after_forward)]
        if replicas_of(optimizer) > 1:  # ahead of DeepSpeed's hooks, which skip an output that needs no gradient
            self._handles.append(module.register_forward_hook(self._keep_in_step, prepend=True))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        for key in self._stock_hooks.keys() & self._module._backward_hooks.keys():
            self._module._backward_hooks[key] = self._stock_hooks[key]
        self._optimizer = lambda: None

    def _unless_too_early(self, hook: Callable[..., Any], module: Any, of_inputs: Any, of_outputs: Any) -> None:
        """If no positional input needs a gradient, torch calls the hook before the module's backward."""
        if any(gradient is not None for gradient in of_inputs):
            hook(module, of_inputs, of_outputs)
            self.awaits_reduction = False
        else:
            self._stock_would_crash = True

    def _keep_in_step(self, module: torch.nn.Module, inputs: Sequence[Any], output: Any) -> Any:
        """This rank's route may have met only frozen weights, and its peers will enter the leaf in backward."""
        if not torch.is_grad_enabled() or any(each.requires_grad for each in found_in(output, torch.Tensor)):
            return None
        if not any(param.requires_grad for param in self.params):
            return None
        PATCH.acted()
        return replaced(output, torch.Tensor, _in_a_graph)

    def _after_forward(self, module: torch.nn.Module, inputs: Sequence[Any], output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        tensors, will_gather = entries_in(output, module)
        for tensor in tensors:
            tensor.register_hook(functools.partial(self._enter, not will_gather))
        if self._stock_hooks:
            # torch has joined the inputs in one node. DeepSpeed's hook is on it already, and so goes first.
            nodes = [each.grad_fn for each in inputs if isinstance(each, torch.Tensor) and each.grad_fn is not None]
            if nodes:
                nodes[0].register_hook(self._leave)

    def _enter(self, must_gather: bool, gradient: Any) -> None:
        optimizer = self._optimizer()
        if optimizer is None:
            return
        if must_gather:
            self._stock_would_crash = True
            PATCH.acted()
            optimizer.parameter_offload.pre_sub_module_backward_function(self._module)
        if reduce_buckets_holding(optimizer, self.params):  # the gradients of a later call of the same leaf
            PATCH.acted()
        self.awaits_reduction = bool(self._stock_hooks)

    def _leave(self, *gradients: Any) -> None:
        if self.awaits_reduction and (optimizer := self._optimizer()) is not None:
            self.reduce(optimizer)

    def reduce(self, optimizer: Stage3) -> None:
        self.awaits_reduction = False
        reduce_buckets_holding(optimizer, self.params)
        if self._stock_would_crash:
            PATCH.acted()
        elif any(param.grad is not None for param in self.params):
            PATCH.changed_results(on_every_rank=False)
        for param in self.params:
            if param.grad is None:
                param.grad = torch.empty_like(param)  # torch insists on the present shape, which may be a released one
                param.grad.data = param.new_zeros(param.ds_shape)
            optimizer.reduce_ready_partitions_and_remove_grads(param)
