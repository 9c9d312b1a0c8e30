"""The error for a script that may have meant to clear gradients, and may not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping

from ....errors import GradfixError
from .names import names_in

if TYPE_CHECKING:
    import torch


def doubtful_read(module: torch.nn.Module, places: Mapping[torch.Tensor, str]) -> GradfixError:
    """`places` has the file and line at which the script read each parameter's `.grad`."""
    place = next(iter(places.values()))
    names = names_in(module, (param for param, own in places.items() if own == place))
    return GradfixError(
        f"{place} read .grad of {names} after a backward pass, when DeepSpeed had already moved those gradients away. "
        "Nothing shows whether the script meant to drop that pass before the next. To drop it, call "
        "engine.zero_grad(). To keep it, leave .grad alone there, and read gradients with "
        "deepspeed.utils.safe_get_full_grad."
    )
