"""Tell the model's code from that of the frameworks, and of this plugin, around it."""

from __future__ import annotations

import os
import sys
from types import FrameType

_ON_THE_WAY = (
    "torch.",
    "deepspeed.comm.",
    "ds_gradfix.checking.deep.",
    "ds_gradfix.registry.",
    "contextlib",
    "typing_extensions",
)
_PLUMBING = (
    "deepspeed.checkpoint.",
    "deepspeed.runtime.",
    "deepspeed.utils.",
    "ds_gradfix.",
    "megatron.core.distributed.",
    "megatron.core.optimizer.",
    "megatron.core.pipeline_parallel.",
)
_MODEL_PARTS = (
    "deepspeed.runtime.domino.",
    "deepspeed.runtime.quantization.",
    "deepspeed.runtime.sequence_parallel.",
    "deepspeed.runtime.zero.linear",
    "ds_gradfix.fixes.megatron.losses.",
    "ds_gradfix.fixes.tensor_parallel.",
    "ds_gradfix.fixes.torch.",
    "ds_gradfix.verify.",
)


def is_plumbing(module: str) -> bool:
    """Such code moves weights and gradients about, which the ordinary check judges."""
    return module.startswith(_PLUMBING) and not module.startswith(_MODEL_PARTS)


def models_line() -> str:
    """The file and line that called into torch. Empty if plumbing did."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        frame = frame.f_back
    if frame is None or is_plumbing(frame.f_globals.get("__name__", "")):
        return ""
    return f"{os.path.join(*frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno}"
