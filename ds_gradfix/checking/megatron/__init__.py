"""The check's view of Megatron-Core's model chunks and optimizer."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Mapping

import torch

from ...registry import Edits, Original
from ...views.layout import Layout, Sharing
from ...views.layout import megatron as layouts
from .. import foreign
from ..graphs import outside_graphs
from ..hooks import Hooks
from ..judging.evidence import Rules
from ..ledger import Ledger
from ..ledger.samples import Samples, take
from ..ledger.tripwire import Tripwire
from .schedule import ScheduleWatch

_ADDING_LOSSES = ("num_moe_experts", "mtp_num_layers", "dsa_indexer_loss_coeff")
_TOKEN_MEAN = "Set calculate_per_token_loss, and let the loss function return its sum and its number of tokens"


class MegatronJob:
    def __init__(self, chunks: Mapping[str, Any], optimizer: Any) -> None:
        """`chunks` are by the prefix that their parameters' names get."""
        self._named_chunks, self._optimizer = chunks, optimizer
        self.model = list(chunks.values())
        self.steps_taken = 0
        self._fused_sums: dict[int, torch.Tensor] = {}
        self._schedule: ScheduleWatch | None = None
        self._tripwire: Tripwire | None = None

    def ranks(self) -> None:
        return None

    def stages(self) -> int:
        return layouts.stage_count(self.model)

    def roots(self) -> Mapping[str, Any]:
        return self._named_chunks

    def reader(self) -> Any:
        return None if layouts.stage_of_chunk(0) else self.model[0]

    def layout(self) -> Layout:
        return layouts.layout_of(self._named_chunks, self._optimizer)

    def sharing(self) -> Sharing:
        return layouts.sharing()

    def rules(self) -> Rules:
        members = layouts.members_of(self._optimizer)
        config = self._optimizer.config if not members else members[0].config
        is_scaled = config.fp16 or bool(config.loss_scale)
        scale = float(self._loss_scale()) if is_scaled else 1.0
        micro_batches = self._schedule.micro_batches if self._schedule else 1
        adds_losses = any(getattr(self.model[0].config, name, None) for name in _ADDING_LOSSES)
        clip = float(config.clip_grad)
        return Rules(self.steps_taken + 1, clip, scale, micro_batches, is_scaled, _TOKEN_MEAN, adds_losses=adds_losses)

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
        self._tripwire = tripwire = Tripwire(self._main_gradients, ledger.layout.device)

        def book() -> None:
            with ledger.doubts:
                produced.book(1 / (ledger.layout.replicas * self._loss_scale()))
                if ledger.may_stop and not first.ddp_config.overlap_grad_reduce:  # or reductions are changing them
                    tripwire.set()

        def megatrons_call(original: Original, *args: Any, **kwargs: Any) -> Any:
            """Whatever happens to the gradients between such calls is the script's doing."""
            if not ledger.may_stop:
                return original(*args, **kwargs)
            with ledger.doubts:
                ledger.touched |= tripwire.is_tripped()
            result = original(*args, **kwargs)
            with ledger.doubts:
                tripwire.set()
            return result

        def clear(slots: torch.Tensor, original: Original, *args: Any, **kwargs: Any) -> Any:
            produced.clear(slots)
            self._fused_sums.clear()
            return original(*args, **kwargs)

        def divide_by_tokens(original: Original, scaling_factor: Any) -> Any:
            with ledger.doubts:
                produced.rescale(scaling_factor)
                ledger.token_factor = ledger.token_factor * scaling_factor
            return megatrons_call(original, scaling_factor)

        # Schedules start their passes in several ways, some of which no Python function sees.
        produced.on_first_arrival = lambda: torch.autograd.Variable._execution_engine.queue_callback(book)
        if first.config.gradient_accumulation_fusion:
            produced.adjust = functools.partial(_fused_gradient, samples, self._fused_sums)
        for chunk in self.model:
            own = set(map(id, chunk.parameters()))
            slots = samples.spread([id(parameter) in own for parameter in samples.parameters]) > 0
            edits.wrap(chunk, "zero_grad_buffer", functools.partial(clear, slots))
            edits.wrap(chunk, "finish_grad_sync", megatrons_call)
            edits.wrap(chunk, "scale_gradients", divide_by_tokens if chunk is first else megatrons_call)
        self._schedule = ScheduleWatch(self.model, ledger, self._loss_scale)
        self._schedule.install(edits)

    def _main_gradients(self) -> list[torch.Tensor]:
        return [each.main_grad for chunk in self.model for each in chunk.parameters() if hasattr(each, "main_grad")]

    @contextlib.contextmanager
    def updating(self, ledger: Ledger, clips: bool, on_ready: Callable[[bool], None]) -> Iterator[None]:
        def read(original: Original, *args: Any, **kwargs: Any) -> Any:
            """The gradients are unscaled and clipped by now, for all optimizers of a chain and on all ranks."""
            with ledger.doubts:
                ledger.consumed.read(ledger.masters(), clips)
            on_ready(True)
            return original(*args, **kwargs)

        with ledger.doubts:
            ledger.touched |= self._tripwire is not None and self._tripwire.is_tripped()
        edits = Edits()
        edits.wrap(self._optimizer, "step_with_ready_grads", read)
        try:
            yield
        finally:
            edits.undo()
            self._fused_sums.clear()

    def runs_foreign_code(self) -> bool:
        finalize = self.model[0].config.finalize_model_grads_func
        objects = [*self.model, self._optimizer, *layouts.members_of(self._optimizer)]
        is_own = finalize is not None and foreign.is_foreign(finalize, "megatron")
        return is_own or foreign.replaces_methods(objects, "megatron")

    def lets_script_at_gradients(self) -> bool:
        """The inner optimizers' hooks run after the check has read the gradients."""
        return foreign.has_hooks((), (each for chunk in self.model for each in chunk.parameters()), "megatron")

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
