"""Tell the report and the log what DeepSpeed's own transfers would have made of each crossing."""

from __future__ import annotations

from typing import Any

import torch

from .....boundary.slices import Slices
from .....boundary.stage import Seeds
from .....views.pipeline import PipelineEngine
from . import PATCH


def _flat(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class Stock:
    """Only the sender of the activations judges, so that each crossing counts once."""

    def __init__(self, engine: PipelineEngine, phases: int) -> None:
        is_between = not engine.is_first_stage() and not engine.is_last_stage()
        self._shares_buffers = phases == 1 and is_between and hasattr(type(engine), "_allocate_or_extend_buffers")
        self._layouts: dict[int | None, list[tuple[torch.Size, torch.dtype]]] = {}  # by phase
        self._floats_sent: dict[int, int] = {}  # by buffer, where stock has coped so far

    def forget_shapes(self) -> None:
        self._layouts.clear()

    def note_outputs(
        self, engine: PipelineEngine, buffer_id: int, outputs: Any, phase: int | None, is_sliced: bool
    ) -> None:
        tensors, training = _flat(outputs), torch.is_grad_enabled()
        layout, floats = [], 0
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor) or not (tensor.is_contiguous() or (is_sliced and not index)):
                return PATCH.acted()
            if tensor.is_floating_point():
                floats += 1
                if training and (not tensor.requires_grad or (is_sliced and index)):
                    return PATCH.acted()
            layout.append((tensor.shape, tensor.dtype))
        if self._layouts.setdefault(phase, layout) != layout and not vars(engine).get("dynamic_shape"):
            PATCH.acted()
        elif training:
            self._floats_sent[buffer_id] = floats

    def note_turn(self, buffer_id: int, outputs: Any) -> None:
        """At the turn, DualPipeV hands the outputs over within the rank, where shapes and strides do not matter."""
        tensors = _flat(outputs)
        if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            PATCH.acted()
        elif torch.is_grad_enabled():
            self._floats_sent[buffer_id] = sum(tensor.is_floating_point() for tensor in tensors)

    def note_gradients(self, engine: PipelineEngine, buffer_id: int, seeds: Seeds) -> None:
        sent = self._floats_sent.pop(buffer_id, None)
        if sent is None:
            return
        floats = [gradient for gradient in seeds.gradients if gradient.is_floating_point()]
        if len(floats) < sent or not sent:
            PATCH.acted()
        elif len(floats) < len(seeds.gradients):
            PATCH.changed_results("a complex tensor that crosses between stages got no gradient", on_every_rank=False)
        elif self._shares_buffers and _reuses_another_dtype(engine.pipe_buffers["inputs"][buffer_id], floats):
            PATCH.changed_results("a stage received gradients in a buffer of another dtype", on_every_rank=False)

    def note_slices(self, slices: Slices | None) -> None:
        if slices is not None and slices.tensors_differ:
            size = "slices of tensors that differ between tensor-parallel ranks were joined into one"
            PATCH.changed_results(size, on_every_rank=False)


def _reuses_another_dtype(inputs: Any, gradients: list[torch.Tensor]) -> bool:
    """Stock receives the nth gradient in the buffer of the nth input, if that is large enough."""
    return any(
        isinstance(held, torch.Tensor) and held.dtype != gradient.dtype and held.numel() >= gradient.numel()
        for held, gradient in zip(_flat(inputs), gradients)
    )
