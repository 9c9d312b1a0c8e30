"""Sample what the model and its modules are given, during the first step that is checked."""

from __future__ import annotations

import functools
from typing import Any, Mapping

import torch
from torch import nn

from ...views.graph import is_in_a_pass
from ..audit.cuts import tensors_in
from ..hooks import Hooks, hookable_modules
from ..ledger.samples import PER_TENSOR, Places, take

_MOST_CALLS = 8  # of one module: a few micro-batches show a recomputation as well as all
_MOST_MODULES = 2000
_PER_BATCH = 1024


def _is_readable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_meta or tensor.is_quantized or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    # Megatron frees the storage of some activations, and leaves their shape.
    return bool(tensor.numel() and tensor.untyped_storage().nbytes()) and tensor.dtype in _DTYPES


_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64)


class Inputs:
    def __init__(self, device: torch.device) -> None:
        self._device, self._places = device, Places()
        self._given: dict[str, list[tuple[torch.Size, torch.Tensor]]] = {}
        self._again: list[
            tuple[str, torch.Tensor, list[torch.Tensor]]
        ] = []  # with the forward calls that it may repeat
        self._batch: list[torch.Tensor] = []

    def watch(self, roots: Mapping[str, nn.Module], reader: nn.Module | None, hooks: Hooks) -> None:
        """`reader` is the module that is given the data, if this rank has it."""
        modules = list(hookable_modules(roots))
        for name, module in modules[:: len(modules) // _MOST_MODULES + 1]:
            hooks.before_forward(module, functools.partial(self._called, name or "the model"))
        if reader is not None:
            hooks.before_forward(reader, self._read)

    def forget(self) -> None:
        for record in (self._given, self._again, self._batch):
            record.clear()

    def _called(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = self._given.setdefault(name, [])
        if not module.training or len(given) > _MOST_CALLS:
            return
        tensors = (each for each in tensors_in((args, kwargs)) if each.is_floating_point() and _is_readable(each))
        if (tensor := next(tensors, None)) is None:
            return
        sample = self._sample(tensor, PER_TENSOR)
        if not is_in_a_pass():
            given.append((tensor.shape, sample))
        elif len(self._again) < _MOST_CALLS * len(self._given):
            self._again += [
                (name, sample, firsts) for firsts in [[s for at, s in given if at == tensor.shape]] if firsts
            ]

    def _read(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and not self._batch:
            self._batch += [self._sample(each, _PER_BATCH) for each in tensors_in((args, kwargs)) if _is_readable(each)]

    def _sample(self, tensor: torch.Tensor, most: int) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():  # selective checkpointing counts the operators that it sees
            return take(tensor, self._places.of(tensor, most))

    @property
    def recomputed(self) -> list[str]:
        return [name for name, _, _ in self._again]

    def gaps(self) -> torch.Tensor:
        """For each of `recomputed`: how far its input was from the nearest one of a forward pass, as a share of it."""
        gaps = [torch.zeros(0, dtype=torch.float32, device=self._device)]
        for _, sample, firsts in self._again:
            known = torch.stack([each.float() for each in firsts]).nan_to_num(0.0, 0.0, 0.0)
            distances = (known - sample.float().nan_to_num(0.0, 0.0, 0.0)).norm(dim=1) / known.norm(dim=1)
            overflowed = ~sample.isfinite().all()
            gaps.append(distances.nan_to_num(0.0, 1.0).min().masked_fill(overflowed, 0)[None].to(self._device))
        return torch.cat(gaps)

    def batch_fingerprint(self) -> torch.Tensor | None:
        """Two numbers, of the first micro-batch."""
        if not self._batch:
            return None
        values = torch.cat([each.to(self._device, torch.float32) for each in self._batch]).nan_to_num(0.0, 0.0, 0.0)
        return torch.stack([values.sum(), values.sin().cumsum(0).sum()])
