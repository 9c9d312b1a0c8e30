"""Fingerprint what Megatron's schedules pass between stages, and note the weights that they give the losses."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

import torch
from megatron.core.pipeline_parallel import schedules
from torch.utils.weak import WeakIdKeyDictionary

from ...registry import Edits, Original
from ...views.layout.megatron import stage_of_chunk
from ..audit.cuts import tensors_in
from ..hooks import Hooks, wrap_unaliased
from ..ledger import Ledger
from ..ledger.relay import EARLIER, LATER, is_followed
from ..loss.terms import Terms


class _Stamp(NamedTuple):
    boundary: int
    side: int
    values: torch.Tensor


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class ScheduleWatch:
    def __init__(self, chunks: Sequence[Any], ledger: Ledger, loss_scale: Callable[[], torch.Tensor]) -> None:
        self._ledger, self._relay, self._loss_scale = ledger, ledger.relay, loss_scale
        self.micro_batches = 1  # of the latest step
        self._stages = {id(chunk): stage_of_chunk(index) for index, chunk in enumerate(chunks)}
        self._inputs, self._outputs = WeakIdKeyDictionary(), WeakIdKeyDictionary()  # the stamp of each tensor

    def install(self, edits: Edits) -> None:
        wrap_unaliased(edits, schedules, "forward_step", self._forward)
        if self._relay is not None:
            wrap_unaliased(edits, schedules, "backward_step", self._backward)

    def _forward(
        self,
        original: Original,
        forward_step_func: Original,
        data_iterator: Any,
        model: Any,
        num_microbatches: int,
        input_tensor: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        stage = (
            self._stages.get(id(model)) if torch.is_grad_enabled() and self._ledger.doubts.allow_watching() else None
        )
        if stage is not None:
            self.micro_batches = num_microbatches
            with self._ledger.doubts:
                self._ledger.produced.follow_parameters()
                self._stamp(self._inputs, stage - 1, LATER, input_tensor)
            forward_step_func = functools.partial(self._with_watched_loss, forward_step_func, model, num_microbatches)
        result = original(forward_step_func, data_iterator, model, num_microbatches, input_tensor, *args, **kwargs)
        if stage is not None:
            with self._ledger.doubts:
                self._stamp(self._outputs, stage, EARLIER, result[0])
        return result

    def _stamp(self, stamps: Any, boundary: int, side: int, value: Any) -> None:
        if self._relay is not None and 0 <= boundary < self._relay.stages - 1:
            for tensor in filter(is_followed, tensors_in(value)):
                stamps[tensor] = _Stamp(boundary, side, self._relay.activation(boundary, side, tensor))

    def _with_watched_loss(self, forward: Original, model: Any, count: int, *args: Any, **kwargs: Any) -> Any:
        output, loss_func = forward(*args, **kwargs)

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = loss_func(*args, **kwargs)
            with self._ledger.doubts:
                if isinstance(result, (tuple, list)) and getattr(result[0], "requires_grad", False):
                    # With three results, the loss is a sum over tokens and the second result is their count.
                    is_sum = len(result) == 3 and not model.config.calculate_per_token_loss
                    terms = [Terms(result[0], count, self._ledger.doubts)] if result[0].grad_fn else []
                    note = functools.partial(self._note_loss, result[1] if is_sum else 1, count, terms)
                    Hooks(self._ledger.doubts).on_gradient(result[0], note)
            return result

        return output, loss_func and watched

    def _note_loss(self, tokens: Any, count: int, terms: list[Terms], gradient: torch.Tensor) -> None:
        """The loss's own weight is for the report alone: it is Megatron's to define."""
        self._ledger.loss_weights.append(((gradient.detach().float() * tokens).reshape(-1)[0], 1 / count))
        if terms:  # taken out, since this hook and the graph would otherwise hold each other
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(self._note_terms, terms.pop()))

    def _note_terms(self, terms: Terms) -> None:
        with self._ledger.doubts:
            layout = self._ledger.layout
            factor = layout.data_ranks / layout.replicas / self._loss_scale()
            self._ledger.passes.append(terms.weights(lambda node: factor))

    def _backward(
        self,
        original: Original,
        input_tensor: Any,
        output_tensor: Any,
        output_tensor_grad: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        hooks = Hooks()
        with self._ledger.doubts:
            for output, gradient in zip(_listed(output_tensor), _listed(output_tensor_grad)):
                if gradient is not None and torch.is_tensor(output) and (stamp := self._outputs.get(output)):
                    if output.requires_grad:  # it counts as used once the pass gets there
                        hooks.on_gradient(output, functools.partial(self._note_gradient, stamp, gradient))
                    else:
                        self._note_gradient(stamp, gradient)
        try:
            sent = original(input_tensor, output_tensor, output_tensor_grad, *args, **kwargs)
        finally:
            hooks.remove()
        for given, gradient in zip(_listed(input_tensor), _listed(sent)):
            if gradient is not None and given is not None and (stamp := self._inputs.get(given)):
                self._note_gradient(stamp, gradient)
        return sent

    def _note_gradient(self, stamp: _Stamp, gradient: torch.Tensor, *_: Any) -> None:
        assert self._relay is not None
        with self._ledger.doubts:
            self._relay.gradient(*stamp, gradient)
