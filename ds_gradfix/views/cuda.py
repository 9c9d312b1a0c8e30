"""The state of torch's CUDA device."""

from __future__ import annotations


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, when the host must not wait for the GPU."""
    import torch

    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
