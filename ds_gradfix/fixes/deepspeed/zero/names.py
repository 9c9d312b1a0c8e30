"""Name parameters in a message."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable, Sequence

from .... import log
from ....views.parameter import Param

if TYPE_CHECKING:
    import torch

_MOST_NAMES = 4


def listed(names: Sequence[str]) -> str:
    return log.listed(names, _MOST_NAMES)


def names_in(module: torch.nn.Module, params: Iterable[Param]) -> str:
    chosen = set(map(id, params))
    return listed([name for name, param in module.named_parameters() if id(param) in chosen])
