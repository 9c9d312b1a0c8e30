"""Keep parts of the master copies, and of their moments, through one step of the inner optimizer.

A part is kept only if its gradient is all zeros, since a script or a kernel can set one past autograd's hooks.
"""

from __future__ import annotations

import functools
from typing import AbstractSet, Any, Callable, Iterable

import torch

from .....views.layout import Piece
from .....views.parameter import gradient_of
from . import PATCH

Undo = Callable[[], object]
# A step that creates these fills them from the gradient and the decay. Other new states may be copies of the weights.
_MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def spans_of(pieces: Iterable[Piece], ids: AbstractSet[int]) -> list[slice]:
    """Neighbours are joined, so that a whole idle tower costs what one tensor does."""
    spans: list[slice] = []
    for piece in pieces:
        if piece.length and piece.parameter in ids:
            start = spans.pop().start if spans and spans[-1].stop == piece.offset else piece.offset
            spans.append(slice(start, piece.offset + piece.length))
    return spans


def _hold_anything(tensors: list[torch.Tensor]) -> list[bool]:
    """With one wait for the device."""
    flags = [(each._values() if each.is_sparse else each).any().to(tensors[0].device) for each in tensors]
    return torch.stack(flags).tolist() if flags else []


def withhold_gradients(optimizer: Any, masters: list[torch.Tensor], decays: bool) -> list[Undo]:
    """The optimizer skips a tensor without a gradient, and does not count the step for it."""
    undo: list[Undo] = []
    for master, has_gradient in zip(masters, _hold_anything(list(map(gradient_of, masters)))):
        if not has_gradient:
            undo.append(functools.partial(setattr, master, "grad", master.grad))
            master.grad = None
            if decays or optimizer.state.get(master):
                PATCH.changed_results()
    return undo


def _moments_of(optimizer: Any, master: torch.Tensor) -> dict[str, torch.Tensor]:
    tensors = {name: value for name, value in optimizer.state.get(master, {}).items() if torch.is_tensor(value)}
    alike = ((name, each) for name, each in tensors.items() if each.is_floating_point() and each.shape == master.shape)
    return {name: each.detach().view(-1) for name, each in alike}


def set_aside(optimizer: Any, master: torch.Tensor, spans: list[slice], decays: bool) -> list[Undo]:
    """A span without decay or moments stays by itself."""
    moments = _moments_of(optimizer, master)
    looked_at = [gradient_of(master).view(-1), *moments.values()]
    flags = iter(_hold_anything([each[span] for span in spans for each in looked_at]))
    undo: list[Undo] = []
    for span in spans:
        has_gradient, *are_moving = (next(flags) for _ in looked_at)
        if not has_gradient and (decays or any(are_moving)):
            pairs = zip(moments.items(), are_moving)
            kept = {name: each[span].clone() if is_moving else None for (name, each), is_moving in pairs}
            undo.append(
                functools.partial(_put_back, optimizer, master, span, master.detach().view(-1)[span].clone(), kept)
            )
            PATCH.changed_results(on_every_rank=False)
    return undo


def _put_back(optimizer: Any, master: torch.Tensor, span: slice, weights: torch.Tensor, kept: dict[str, Any]) -> None:
    master.detach().view(-1)[span] = weights
    for name, moment in _moments_of(optimizer, master).items():
        if name in kept or name in _MOMENTS:
            moment[span] = 0 if kept.get(name) is None else kept[name]
