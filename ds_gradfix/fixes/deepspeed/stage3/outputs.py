"""The outputs of a module at which backward enters it."""

from __future__ import annotations

from typing import Any

from ....containers import found_in


def entries_in(output: Any, module: Any) -> tuple[list[Any], bool]:
    """The output's tensors, and whether ZeRO-3 has hooked them, and so will gather the weights for the backward."""
    import torch

    tensors = found_in(output, torch.Tensor) or found_in(getattr(output, "__dict__", None), torch.Tensor)
    computed = [tensor for tensor in tensors if tensor.grad_fn is not None]
    gathering = [tensor for tensor in computed if _gathers(tensor.grad_fn, module)]
    return gathering or computed, bool(gathering)


def _gathers(node: Any, module: Any) -> bool:
    """Whether `node` gathers `module`'s weights. ZeRO-3 puts one on each tensor in a tuple, list or dict."""
    return type(node).__name__.startswith("PreBackwardFunctionForModule") and node.module is module
