"""Checkpoint a block of pipeline layers so that autograd sees every tensor that goes in or comes out."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Sequence

import torch

from .....containers import replaced
from .....errors import GradfixError
from .....registry import Original
from .....views.pipeline import PipelineModule
from ..state import CHECKPOINTS_ADAPTED
from . import PATCH


def with_adapted_checkpoints(original: Original, module: PipelineModule, *args: Any, **kwargs: Any) -> Any:
    if module.activation_checkpoint_interval <= 0:
        return original(module, *args, **kwargs)
    CHECKPOINTS_ADAPTED.set(module, True)
    # Swapped for the call only: the user chooses this function, and DeepSpeed tells its own apart by identity.
    chosen = module.activation_checkpoint_func
    module.activation_checkpoint_func = functools.partial(_checkpoint_block, module, chosen)
    try:
        return original(module, *args, **kwargs)
    finally:
        module.activation_checkpoint_func = chosen


def _checkpoint_block(
    module: PipelineModule, checkpoint: Callable[..., Any], layers: Callable[..., Any], *inputs: Any
) -> Any:
    block = _Block(layers, inputs)
    arguments = list(block.inputs)
    # A reentrant checkpoint joins the graph only through its arguments.
    if block.training and not any(tensor.requires_grad for tensor in arguments) and _may_train(module, layers):
        block.anchored = True
        arguments.append(torch.empty(0, device=arguments[0].device if arguments else None, requires_grad=True))
    results = checkpoint(block.run, *arguments)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    # torch's own reentrant checkpoint raises if it is left with no differentiable output.
    if str(getattr(checkpoint, "__module__", "")).startswith("deepspeed."):
        block.skip_unused(results)
    if block.mends_a_gradient():
        PATCH.changed_results("checkpointed layers that got no gradient now train", on_every_rank=False)
    outputs = block.outputs_from(results)
    if type(outputs) in (tuple, list):  # as DeepSpeed's checkpoints return them
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
    return outputs


def _may_train(module: PipelineModule, layers: Callable[..., Any]) -> bool:
    bounds = inspect.getclosurevars(layers).nonlocals if inspect.isfunction(layers) else {}
    functions = module.forward_funcs[bounds.get("start") : bounds.get("end")]
    # A plain function can reach any parameter of the stage.
    owners: list[Any] = functions if all(isinstance(function, torch.nn.Module) for function in functions) else [module]
    return any(parameter.requires_grad for owner in owners for parameter in owner.parameters())


class _Gap:
    """Where a tensor was."""


def _hollowed(value: Any) -> tuple[Any, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []

    def take(tensor: torch.Tensor) -> _Gap:
        tensors.append(tensor)
        return _Gap()

    return replaced(value, torch.Tensor, take), tensors


def _filled(hollow: Any, tensors: Sequence[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    return replaced(hollow, _Gap, lambda _: next(remaining))


class _Block:
    """The layers as a function from flat tensors to flat tensors. An input that comes out again goes around it."""

    def __init__(self, layers: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        self._layers = layers
        self._hollow_inputs, self.inputs = _hollowed(inputs)
        bare = set(map(id, inputs))
        self._has_nested_input = any(tensor.requires_grad and id(tensor) not in bare for tensor in self.inputs)
        self.training, self.anchored = torch.is_grad_enabled(), False
        self._has_run = self._reentrant = False
        self._hollow_outputs: Any = None
        self._sources: list[int] = []  # for each output tensor, its index in the inputs followed by the results
        self._positions: list[int] = []  # for each result, its index in the output tensors
        self._complex: list[bool] = []
        self._unused: set[int] = set()

    def run(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first, self._has_run = not self._has_run, True
        versions = [tensor._version for tensor in self.inputs] if first and self.training else []
        hollow, outputs = _hollowed(self._layers(*_filled(self._hollow_inputs, arguments)))
        if first:
            self._refuse_changed_inputs(versions)
            self._learn(hollow, outputs)
        results = [outputs[position] for position in self._positions]
        results = [torch.view_as_real(r.resolve_conj()) if z else r for r, z in zip(results, self._complex)]
        # Autograd attaches the graph to the very objects that it gets, and one of them may be a cached buffer.
        fresh = first and self._reentrant
        return tuple(result.detach() if fresh or n in self._unused else result for n, result in enumerate(results))

    def mends_a_gradient(self) -> bool:
        """Whether a reentrant checkpoint of the bare layers would have lost a gradient."""
        return self._reentrant and (self.anchored or self._has_nested_input or any(self._complex))

    def skip_unused(self, results: Sequence[torch.Tensor]) -> None:
        """A result that gets no gradient would be given zeros, and zero times an infinite derivative is NaN."""
        for number, result in enumerate(results):
            if self._reentrant and result.requires_grad and len(results) > 1:
                self._unused.add(number)
                result.register_hook(functools.partial(self._note_gradient, number))

    def outputs_from(self, results: Sequence[torch.Tensor]) -> Any:
        tensors = self.inputs + [torch.view_as_complex(r) if z else r for r, z in zip(results, self._complex)]
        self.inputs = []  # the graph keeps this object, and a checkpoint may move its inputs off the device
        return _filled(self._hollow_outputs, [tensors[source] for source in self._sources])

    def _note_gradient(self, number: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._unused.discard(number)

    def _learn(self, hollow: Any, outputs: list[torch.Tensor]) -> None:
        self._hollow_outputs, self._reentrant = hollow, self.training and not torch.is_grad_enabled()
        sources = {id(tensor): index for index, tensor in enumerate(self.inputs)}
        for position, tensor in enumerate(outputs):
            if id(tensor) not in sources:
                sources[id(tensor)] = len(self.inputs) + len(self._positions)
                self._positions.append(position)
                self._complex.append(self._reentrant and tensor.is_complex())
            self._sources.append(sources[id(tensor)])

    def _refuse_changed_inputs(self, versions: list[int]) -> None:
        for index, (tensor, version) in enumerate(zip(self.inputs, versions)):
            if tensor._version != version and (tensor.requires_grad or (self.anchored and tensor.is_floating_point())):
                raise GradfixError(
                    f"a checkpointed pipeline layer changed its input {index} in place, so the backward pass cannot "
                    "recompute it. Write `x = x + y` for `x += y`, and set `inplace=False` on activations."
                )
