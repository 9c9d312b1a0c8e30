"""Route a pipeline engine's instructions through its `Crossing`."""

from __future__ import annotations

from typing import Any, Callable

import torch

from .....errors import PatchError
from .....registry import Original
from .....views.pipeline import PipelineEngine, PipeSchedule
from ..state import CHECKPOINTS_ADAPTED
from .crossing import CROSSING, Crossing


def connect(original: Original, engine: PipelineEngine, *args: Any, **kwargs: Any) -> None:
    """Connect while the stages are still together, so that a network that gloo cannot use is found before training."""
    original(engine, *args, **kwargs)
    CROSSING.of(engine)


def run_schedule(original: Original, engine: PipelineEngine, pipe_schedule: PipeSchedule) -> Any:
    with CROSSING.of(engine).schedule(engine, getattr(pipe_schedule, "micro_batches", 0)):
        return original(engine, pipe_schedule)


def reset_shapes(original: Original, engine: PipelineEngine, *args: Any, **kwargs: Any) -> Any:
    if crossing := CROSSING.get(engine):
        crossing.stock.forget_shapes()
    return original(engine, *args, **kwargs)


def _at_once(instruction: Callable[[Crossing, PipelineEngine, int], None], timer: str) -> Callable[..., None]:
    """A handler that commits its transfer immediately, under the `timer` that DeepSpeed reports for the instruction."""

    def handler(_: Original, engine: PipelineEngine, buffer_id: int) -> None:
        crossing, timed = CROSSING.of(engine), engine.wall_clock_breakdown()
        if engine.is_pipe_partitioned or engine.is_grad_partitioned:  # both are off while a schedule runs
            raise PatchError(
                f"{type(engine).__module__} runs pipeline instructions without PipelineEngine._exec_schedule, which "
                "pipeline-boundary needs under tensor parallelism. Set pipe_partitioned and grad_partitioned to false."
            )
        if timed:
            engine.timers(timer).start()
        instruction(crossing, engine, buffer_id)
        crossing.stage.commit()
        if timed:
            engine.timers(timer).stop()

    return handler


send_activations = _at_once(Crossing.send_activations, "pipe_send_output")
receive_activations = _at_once(Crossing.receive_activations, "pipe_recv_input")
send_gradients = _at_once(Crossing.send_gradients, "pipe_send_grad")
receive_gradients = _at_once(Crossing.receive_gradients, "pipe_recv_grad")


def forward(original: Original, engine: PipelineEngine, buffer_id: int) -> None:
    crossing = CROSSING.of(engine)
    crossing.forward(original, engine, buffer_id)
    module = engine.module
    if module.activation_checkpoint_interval > 0:
        if not CHECKPOINTS_ADAPTED.get(module):
            _refuse_untrained_checkpoint(engine, buffer_id)
        CHECKPOINTS_ADAPTED.drop(module)
    if crossing.phases == 2:
        crossing.hand_over_at_the_turn(engine, buffer_id)


def backward(original: Original, engine: PipelineEngine, buffer_id: int) -> None:
    """DeepSpeed keeps one micro-batch's gradients; a schedule may receive several before it uses the first."""
    gradients = CROSSING.of(engine).gradients.pop(buffer_id, None)
    if gradients is not None and engine.grad_layer is not gradients:
        engine.grad_layer = gradients
    original(engine, buffer_id)
    if engine.grad_layer is not None:
        engine.grad_layer = None


def _refuse_untrained_checkpoint(engine: PipelineEngine, buffer_id: int) -> None:
    """Stock crashes here. With the boundary alone, it would run and leave the checkpointed layers untrained."""

    def needs_gradient(buffer: str) -> bool:
        leaves = torch.utils._pytree.tree_flatten(engine.pipe_buffers[buffer][buffer_id])[0]
        return any(getattr(leaf, "requires_grad", False) for leaf in leaves)

    module = engine.module
    if not torch.is_grad_enabled() or getattr(module.activation_checkpoint_func, "__name__", "").startswith("non_"):
        return
    stock_runs = engine.is_first_stage() and needs_gradient("outputs")
    if not stock_runs and not needs_gradient("inputs") and any(p.requires_grad for p in module.parameters()):
        raise PatchError(
            f"no input of stage {engine.stage_id} requires a gradient, so reentrant checkpointing would leave its "
            "layers untrained. Set use_reentrant to false, or let the patch pipeline-checkpoint act: it must be on, "
            "and the model must call PipelineModule.forward."
        )
