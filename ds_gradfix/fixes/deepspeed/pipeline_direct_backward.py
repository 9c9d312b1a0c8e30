"""Tell the engine that a stage's backward pass is its own, not a user's direct call."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch, shape

FLAG = "_running_engine_backward"


def _as_the_engine(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    before = getattr(engine, FLAG)
    setattr(engine, FLAG, True)
    try:
        return original(engine, *args, **kwargs)
    finally:
        setattr(engine, FLAG, before)


def install(edits: Edits) -> None:
    from deepspeed.runtime.pipe.engine import PipelineEngine

    if FLAG in shape.words(PipelineEngine._exec_backward_pass):
        raise NotNeeded("the backward instruction sets the flag itself in this build")
    shape.expect(PipelineEngine, "_backward_prologue", uses=[FLAG])
    edits.wrap(PipelineEngine, "_exec_backward_pass", _as_the_engine)


PATCH = Patch(
    id="pipeline-direct-backward",
    fault='a pipeline without ZeRO raises "Direct calls to tensor.backward() are not supported"',
    affected=">=0.18.3,<0.18.5",
    fixed_in="0.18.5",
    install=install,
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/7787",),
    # On its own, this patch would turn the crash into wrongly scaled gradients.
    requires=("pipeline-gas-once",),
    configs=({"zero_stage": (0,)}, {"zero_stage": (1,), "precision": ("fp16",)}),
    only_if="the model is a PipelineModule with two or more stages",
)
