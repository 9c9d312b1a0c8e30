"""Measure each parameter's gradients as autograd delivers them, before a framework moves, shards or frees them."""

from __future__ import annotations

import functools
from typing import Any, Iterator, Mapping

import torch
from torch import nn

from ...views.layout import full_numel
from ..hooks import Hooks


def peak(tensor: Any) -> torch.Tensor | None:
    """The largest magnitude on this rank, NaN if there is one, left on the device. None if the rank holds nothing."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # reducing a DTensor would be a collective
    if tensor is None or tensor.is_meta or not tensor.numel():
        return None
    values = tensor.detach()._values() if tensor.is_sparse else tensor.detach()
    if not values.numel():
        return values.new_zeros(())
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    # Without the copy that `abs` would make, and that `aminmax` makes of a tensor with other strides.
    least, most = torch.aminmax(values) if values.is_contiguous() else (values.amin(), values.amax())
    return torch.maximum(-least, most)


def _to_host(peaks: Mapping[str, torch.Tensor | None]) -> dict[str, float]:
    """Stacks the values first, so as to wait only once for each device and dtype."""
    groups: dict[Any, dict[str, torch.Tensor]] = {}
    for name, value in peaks.items():
        if value is not None:
            groups.setdefault((value.device, value.dtype), {})[name] = value
    return {
        name: value
        for group in groups.values()
        for name, value in zip(group, torch.stack(list(group.values())).tolist())
    }


def _stored(parameter: nn.Parameter) -> torch.Tensor | None:
    main_grad = getattr(parameter, "main_grad", None)
    return parameter.grad if main_grad is None else main_grad


class Gradients:
    def __init__(self, roots: Mapping[str, nn.Module], hooks: Hooks) -> None:
        self._roots, self._hooks = roots, hooks
        self._hooked: dict[int, nn.Parameter] = {}
        self._largest: dict[str, torch.Tensor] = {}
        self._latest: dict[str, torch.Tensor] = {}
        self._zero_weights: set[str] | None = None
        self.parameters: dict[str, nn.Parameter] = {}
        self.refresh()

    def _trainable(self) -> Iterator[tuple[str, nn.Parameter]]:
        for prefix, root in self._roots.items():
            for name, parameter in root.named_parameters(prefix):
                usable = parameter.requires_grad and parameter.is_leaf and not nn.parameter.is_lazy(parameter)
                if usable and full_numel(getattr(parameter, "_local_tensor", parameter)):
                    yield name, parameter

    def refresh(self) -> None:
        """Follow parameters that have been frozen, thawed or replaced."""
        names: dict[int, str] = {}
        self.parameters = {name: each for name, each in self._trainable() if names.setdefault(id(each), name) == name}
        for name, parameter in self.parameters.items():
            if id(parameter) not in self._hooked:
                self._hooked[id(parameter)] = parameter
                self._hooks.on_gradient(parameter, functools.partial(self._arrived, name, parameter))

    def _arrived(self, name: str, parameter: nn.Parameter, grad: torch.Tensor) -> None:
        # Megatron's fused kernels write to main_grad, and hand autograd uninitialised memory.
        value = peak(_stored(parameter) if getattr(parameter, "grad_added_to_main_grad", False) else grad)
        if value is not None:
            self._latest[name] = value
            largest = self._largest.get(name)
            self._largest[name] = value if largest is None else torch.maximum(largest.to(value.device), value)

    @property
    def arrived(self) -> bool:
        return bool(self._latest)

    def were_cleared(self) -> bool:
        """Whether the training loop has thrown away what arrived since the last `take`."""
        nonzero = (name for name, value in _to_host(self._largest).items() if value and name in self.parameters)
        witness = next(nonzero, None)
        return witness is not None and not peak(_stored(self.parameters[witness]))

    def take(self, forgive_overflow: bool = False) -> dict[str, float]:
        """The peak of each parameter that got a gradient, since the last call.

        With `forgive_overflow`, a non-finite peak gives way to the latest one: its step may have been skipped unseen.
        """
        largest = self._largest
        if forgive_overflow:
            largest = {name: value.where(value.isfinite(), self._latest[name]) for name, value in largest.items()}
        peaks = _to_host(largest)
        self._largest, self._latest = {}, {}
        # Deferred and sharded gradients bypass the hook. Stored zeros say nothing: frameworks fill them in.
        stored = _to_host({name: peak(_stored(each)) for name, each in self.parameters.items() if not peaks.get(name)})
        return {**peaks, **{name: value for name, value in stored.items() if value}}

    def zero_weights(self) -> set[str]:
        """The weights, biases aside, that are still all zeros. Under ZeRO-3, as far as this rank's part shows."""
        weights = {
            name: peak(getattr(each, "ds_tensor", each))
            for name, each in self.parameters.items()
            if not name.endswith("bias") and (self._zero_weights is None or name in self._zero_weights)
        }
        self._zero_weights = {name for name, value in _to_host(weights).items() if value == 0}
        return self._zero_weights
