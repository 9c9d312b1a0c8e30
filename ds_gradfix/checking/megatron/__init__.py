"""The check's view of Megatron-Core's model chunks and optimizer."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Mapping

import torch

from ...registry import Edits, Original
from ...views.layout import Layout
from ...views.layout import megatron as layouts
from ..graphs import outside_graphs
from ..hooks import Hooks
from ..judging.evidence import Rules
from ..ledger import Ledger
from ..ledger.samples import Samples, take
from .schedule import ScheduleWatch


class MegatronJob:
    def __init__(self, chunks: Mapping[str, Any], optimizer: Any) -> None:
        """`chunks` are by the prefix that their parameters' names get."""
        self._named_chunks, self._optimizer = chunks, optimizer
        self.model = list(chunks.values())
        self.steps_taken = 0
        self._fused_sums: dict[int, torch.Tensor] = {}

    def ranks(self) -> None:
        return None

    def stages(self) -> int:
        return layouts.stage_count(self.model)

    def layout(self) -> Layout:
        return layouts.layout_of(self._named_chunks, self._optimizer)

    def rules(self) -> Rules:
        members = layouts.members_of(self._optimizer)
        config = self._optimizer.config if not members else members[0].config
        is_scaled = config.fp16 or bool(config.loss_scale)
        scale = float(self._loss_scale()) if is_scaled else 1.0
        return Rules(self.steps_taken + 1, float(config.clip_grad), scale, 1, is_scaled)

    def _loss_scale(self) -> torch.Tensor:
        return self._optimizer.get_loss_scale().reshape(())

    def follow_steps(self, edits: Edits, around_step: Callable[..., Any], on_end: Callable[[], object]) -> None:
        def count(original: Original, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.steps_taken += 1
            return result

        def step(original: Original, *args: Any, **kwargs: Any) -> Any:
            return around_step(functools.partial(count, original), *args, **kwargs)

        edits.wrap(self._optimizer, "step", outside_graphs(step, is_step=True))

    def follow_backward(self, ledger: Ledger, hooks: Hooks, edits: Edits, at_step_start: bool) -> None:
        produced, first, samples = ledger.produced, self.model[0], ledger.samples

        def book() -> None:
            with ledger.doubts:
                produced.book(1 / (ledger.layout.replicas * self._loss_scale()))

        def clear(slots: torch.Tensor, original: Original, *args: Any, **kwargs: Any) -> Any:
            produced.clear(slots)
            self._fused_sums.clear()
            return original(*args, **kwargs)

        def divide_by_tokens(original: Original, scaling_factor: Any) -> Any:
            produced.rescale(scaling_factor)
            return original(scaling_factor)

        # Schedules start their passes in several ways, some of which no Python function sees.
        produced.on_first_arrival = lambda: torch.autograd.Variable._execution_engine.queue_callback(book)
        if first.config.gradient_accumulation_fusion:
            produced.adjust = functools.partial(_fused_gradient, samples, self._fused_sums)
        for chunk in self.model:
            own = set(map(id, chunk.parameters()))
            slots = samples.spread([id(parameter) in own for parameter in samples.parameters]) > 0
            edits.wrap(chunk, "zero_grad_buffer", functools.partial(clear, slots))
        edits.wrap(first, "scale_gradients", divide_by_tokens)
        ScheduleWatch(self.model, ledger).install(edits)

    @contextlib.contextmanager
    def updating(self, ledger: Ledger, clips: bool, on_ready: Callable[[], None]) -> Iterator[None]:
        def read(original: Original, *args: Any, **kwargs: Any) -> Any:
            """The gradients are unscaled and clipped by now, for all optimizers of a chain and on all ranks."""
            with ledger.doubts:
                ledger.consumed.read(ledger.masters(), clips)
            on_ready()
            return original(*args, **kwargs)

        edits = Edits()
        edits.wrap(self._optimizer, "step_with_ready_grads", read)
        try:
            yield
        finally:
            edits.undo()
            self._fused_sums.clear()

    def monitor(self, worst_error: float) -> None:
        """Megatron-Core has no monitor."""


def _fused_gradient(samples: Samples, sums: dict[int, torch.Tensor], index: int, arrived: torch.Tensor) -> torch.Tensor:
    """Fused kernels add to `main_grad` themselves, and hand autograd a dummy. So take what it has beyond `sums`."""
    parameter: Any = samples.parameters[index]
    before = sums.get(index, 0.0)
    if getattr(parameter, "grad_added_to_main_grad", False):
        is_real = getattr(parameter, "zero_out_wgrad", False)  # the dummy is zeros, plus what other uses gave
        arrived = take(parameter.main_grad, samples.places[index]).float() - before + (arrived if is_real else 0)
    sums[index] = before + arrived.float()
    return arrived
