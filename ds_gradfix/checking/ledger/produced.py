"""The samples of the gradients that autograd delivers, summed with the weights that PyTorch would give them."""

from __future__ import annotations

import collections
import functools
from typing import Callable, NamedTuple, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from ..hooks import Hooks
from .doubts import Doubts
from .samples import Samples, take

# The rows of a page. An optional term may have been kept or dropped, with equal right.
SUM, SQUARES, OPTIONAL, MISWEIGHTED = range(4)


class Shares(NamedTuple):
    """For a pass in which the framework did not scale all gradients alike. One value for each parameter."""

    factors: Sequence[float]  # by which its gradient was multiplied
    errors: Sequence[float]  # how far off some part of its gradient is, which no factor can undo


def _is_query() -> bool:
    """In a leaf's hook: whether `torch.autograd.grad` wants the gradient, which is then not accumulated."""
    try:
        torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:  # torch refuses the question exactly then
        return True
    return False


class Produced:
    def __init__(self, samples: Samples, doubts: Doubts) -> None:
        self._samples, self._doubts = samples, doubts
        self._hooks = Hooks()
        self._removers: dict[int, RemovableHandle] = {}
        self._hook_counts: list[int] = []
        self._indices: list[int] = []
        self._values: list[torch.Tensor] = []
        # Small tensors made in mid-pass would split the memory that the pass frees, which it then cannot use again.
        self._buffers = {
            index: torch.empty_like(places, dtype=parameter.dtype)
            for index, (parameter, places) in enumerate(zip(samples.parameters, samples.places))
            if samples.stride == 1  # or the buffers themselves would take more
        }
        self._pages = samples.row().repeat(2, 4, 1)
        self._open, self._committed = self._pages
        self.dropped_overflow = torch.zeros((), dtype=torch.bool, device=samples.device)
        self._accumulating_task: int | None = None  # autograd's id of the latest pass that was no query
        self.on_first_arrival: Callable[[], None] = lambda: None
        self.adjust: Callable[[int, torch.Tensor], torch.Tensor] | None = None
        self.reset()

    def attach(self, hooks: Hooks) -> None:
        self._hooks, self._removers = hooks, {}
        self._hook_counts = [0] * len(self._samples.parameters)
        self.follow_parameters()

    def reset(self) -> None:
        self._pages.zero_()
        self.dropped_overflow.zero_()
        self.has_open = False
        self.scale = 1.0  # for the whole page, once the last stage has told the others
        self.arrivals: collections.Counter[int] = collections.Counter()
        self.passed_over: set[int] = set()  # autograd came to them with no gradient
        self._indices.clear()
        self._values.clear()
        self._free = self._buffers.copy()

    def follow_parameters(self) -> None:
        """Hook newly thawed parameters, and stay behind the script's own hooks, which may change the gradient."""
        for index, parameter in enumerate(self._samples.parameters):
            if parameter.requires_grad and len(parameter._backward_hooks or ()) != (self._hook_counts[index] or -1):
                if index in self._removers:
                    self._removers[index].remove()
                arrived = functools.partial(self._arrived, index, parameter)
                self._removers[index] = self._hooks.on_gradient(parameter, arrived, or_none=True)
                self._hook_counts[index] = len(parameter._backward_hooks or ())

    def _arrived(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
        with self._doubts:
            task = torch._C._current_graph_task_id()
            if gradient is None:
                self.passed_over.add(index)
            elif parameter.requires_grad and (task == self._accumulating_task or not _is_query()):
                self._accumulating_task = task
                if not self._indices:
                    self.on_first_arrival()
                # A second gradient in the same pass, as from a reentrant checkpoint, finds its buffer taken.
                values = take(gradient, self._samples.places[index], self._free.pop(index, None))
                self._values.append(values if self.adjust is None else self.adjust(index, values))
                self._indices.append(index)

    @property
    def pending(self) -> Sequence[int]:
        """The parameters whose gradients have arrived and are not booked yet."""
        return self._indices

    def book(self, scale: torch.Tensor | float = 1.0, shares: Shares | None = None) -> None:
        if not self._indices:
            return
        indices, values, self._indices, self._values = self._indices, self._values, [], []
        slots, terms = self._samples.slots_of(indices), torch.cat(values).float() * scale
        self._free = self._buffers.copy()
        self.arrivals.update(indices)
        if shares is not None:
            terms = terms / self._samples.spread(shares.factors)[slots]
            self._open[MISWEIGHTED].index_add_(0, slots, terms.abs() * self._samples.spread(shares.errors)[slots])
        self.has_open = True
        self._open[SUM].index_add_(0, slots, terms)
        self._open[SQUARES].index_add_(0, slots, terms.square())

    def commit(self) -> None:
        """The script has handed the micro-batches so far to the engine, with a `step` that updates nothing yet."""
        if self.has_open:
            self._committed += self._open
            self._open.zero_()
            self.has_open = False

    def clear(self, slots: torch.Tensor) -> None:
        """The gradients are gone where `slots` is true."""
        self._open.masked_fill_(slots, 0)
        self._committed.masked_fill_(slots, 0)

    def drop(self, slots: torch.Tensor) -> None:
        """The script has cleared the gradients where `slots` is true, but the framework may hold them elsewhere.

        Many scripts clear after every micro-batch, and rely on ZeRO to keep the committed ones all the same.
        """
        self.dropped_overflow |= (slots & ~self._open[SUM].isfinite()).any()
        optional = self._committed[OPTIONAL] + self._committed[SUM].masked_fill(~slots, 0)
        self.clear(slots)
        if not self.has_open:
            self._committed[OPTIONAL] = optional

    def rescale(self, factor: torch.Tensor | float) -> None:
        self._pages *= factor
        self._pages[:, SQUARES] *= factor

    def page(self) -> torch.Tensor:
        page = (self._open + self._committed) * self.scale
        page[SQUARES] *= self.scale
        return page
