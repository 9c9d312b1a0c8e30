"""Let a None gradient through the hook that DeepSpeed puts on a model's outputs."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch


def _pass_none(original: Callable[..., Any], engine: Any, grad: Any) -> Any:
    return None if grad is None else original(engine, grad)


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect

    expect(DeepSpeedEngine, "_backward_prologue_per_tensor", takes=["grad"], uses=["gradient_accumulation_steps"])
    edits.wrap(DeepSpeedEngine, "_backward_prologue_per_tensor", _pass_none)


PATCH = Patch(
    id="engine-hook-none",
    fault="backward crashes when one of the model's outputs gets no gradient",
    affected="==0.18.3",
    fixed_in="0.18.4",
    install=install,
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/7708",),
    only_if="the model is compiled, or returns several results of one operation, and the loss ignores one of them",
)
