"""Route a pipeline engine's instructions through its `Crossing`."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.pipe.engine import PipelineEngine

from ...boundary.frames import PROTOCOL
from ...errors import PatchError
from ...registry import Conflict, Edits, shape
from ._pipeline_crossing import ATTRIBUTE, Crossing, claim_gradients, connect, disconnect
from ._pipeline_shortcuts import install_shortcuts, may_read_sent_outputs, replayed
from ._pipeline_start import agree_at_start
from .pipeline.state import CHECKPOINTS_ADAPTED

Original = Callable[..., Any]
# instruction: DeepSpeed's method, ours, and the timer that DeepSpeed reports for it
TRANSFERS: dict[Any, tuple[str, Callable[..., None], str]] = {
    schedule.SendActivation: ("_exec_send_activations", Crossing.send_activations, "pipe_send_output"),
    schedule.RecvActivation: ("_exec_recv_activations", Crossing.receive_activations, "pipe_recv_input"),
    schedule.SendGrad: ("_exec_send_grads", Crossing.send_gradients, "pipe_send_grad"),
    schedule.RecvGrad: ("_exec_recv_grads", Crossing.receive_gradients, "pipe_recv_grad"),
}
_SENDS_FOR_ITSELF = {"p2p", "send", "recv", "isend", "irecv", "_queue_p2p"}


@functools.lru_cache(maxsize=64)
def _rival(function: Any) -> str | None:
    """The module of a foreign instruction that speaks DeepSpeed's protocol itself, instead of calling DeepSpeed's."""
    for layer in shape.layers(function):
        code, home = getattr(layer, "__code__", None), shape.home_of(layer)
        if code is not None and not home.startswith("deepspeed.") and _SENDS_FOR_ITSELF.intersection(code.co_names):
            return home
    return None


def _conflict_in(table: dict[Any, Any]) -> str:
    for instruction, (method, _, _) in TRANSFERS.items():
        if other := _rival(table.get(instruction)):
            return f"{other} has replaced {method} with its own way of sending between stages"
    return ""


def _check_shape(dual_pipe: Any) -> None:
    if conflict := _conflict_in(PipelineEngine._INSTRUCTION_MAP):
        raise Conflict(conflict)
    for method, _, _ in TRANSFERS.values():
        shape.expect(PipelineEngine, method, uses=["pipe_buffers", "p2p"], takes=["buffer_id"])
        if dual_pipe:
            shape.expect(dual_pipe, method, uses=["_queue_p2p"], takes=["buffer_id", "phase"])
    shape.expect(PipelineEngine, "_exec_schedule", uses=["_INSTRUCTION_MAP"])
    shape.expect(PipelineEngine, "_exec_forward_pass", uses=["pipe_buffers", "inputs", "outputs", "clone"])
    shape.expect(PipelineEngine, "_exec_backward_pass", uses=["pipe_buffers", "outputs", "grad_layer"])
    if dual_pipe:
        for method in ("_exec_forward_pass", "_exec_backward_pass"):
            shape.expect(dual_pipe, method, uses=["_is_last_rank", "_phase1_buffer"], takes=["buffer_id", "phase"])


def _turns_around(engine: Any) -> bool:
    """Whether DualPipeV is running the stage whose successor is on this same rank."""
    return vars(engine).get("_active_phase") == 0 and bool(engine._is_last_rank())


class Instructions:
    def __init__(self, edits: Edits, patch_id: str) -> None:
        self._edits = edits
        self._dual_pipe = getattr(sys.modules.get("deepspeed.runtime.pipe.dualpipev"), "DualPipeVEngine", None)
        _check_shape(self._dual_pipe)
        self._ensure_ready = agree_at_start(edits, patch_id, PROTOCOL, then=functools.partial(connect, patch_id))

    def install(self) -> None:
        install_shortcuts(self._edits)
        wrap = self._edits.wrap
        if hasattr(PipelineEngine, "destroy"):
            wrap(PipelineEngine, "destroy", disconnect)
        wrap(PipelineEngine, "_exec_schedule", self._run_schedule)
        wrap(PipelineEngine, "_exec_forward_pass", self._forward)
        wrap(PipelineEngine, "_exec_backward_pass", self._backward)
        for method, ours, timer in TRANSFERS.values():
            wrap(PipelineEngine, method, functools.partial(self._transfer, ours, timer))
        if self._dual_pipe:
            wrap(self._dual_pipe, "_exec_forward_pass", self._dual_forward)
            wrap(self._dual_pipe, "_exec_backward_pass", self._dual_backward)
            wrap(self._dual_pipe, "_exec_commit_p2p", self._dual_commit)
            for method, ours, _ in TRANSFERS.values():
                wrap(self._dual_pipe, method, functools.partial(self._dual_transfer, ours))

    def _crossing(self, engine: Any) -> Crossing:
        self._ensure_ready(engine)
        crossing: Crossing = vars(engine)[ATTRIBUTE]
        return crossing

    def _run_schedule(self, original: Original, engine: Any, pipe_schedule: Any) -> Any:
        if conflict := _conflict_in(engine._INSTRUCTION_MAP):
            raise PatchError(f"pipeline-boundary is in conflict: {conflict}. Remove that, or disable the patch.")
        phases = 2 if self._dual_pipe and isinstance(engine, self._dual_pipe) else 1
        crossing, steps = self._crossing(engine), replayed(engine, pipe_schedule)
        micro_batches = getattr(pipe_schedule, "micro_batches", 0)
        with crossing.schedule(engine, micro_batches, phases, keep_outputs=may_read_sent_outputs(engine, steps)):
            return original(engine, steps)

    def _transfer(self, ours: Callable[..., None], timer: str, _: Original, engine: Any, buffer_id: int) -> None:
        crossing, timed = self._crossing(engine), engine.wall_clock_breakdown()
        crossing.refuse_stock_partitioning(engine)
        if timed:
            engine.timers(timer).start()
        crossing.transfer(ours, engine, buffer_id)
        crossing.stage.commit()
        if timed:
            engine.timers(timer).stop()

    def _forward(self, original: Original, engine: Any, buffer_id: int) -> None:
        crossing = self._crossing(engine)
        crossing.forward(engine, buffer_id, functools.partial(original, engine, buffer_id))
        module = engine.module
        if module.activation_checkpoint_interval > 0 and not CHECKPOINTS_ADAPTED.of(module):
            _refuse_untrained_checkpoint(engine, buffer_id)
        if _turns_around(engine):
            outputs = engine.pipe_buffers["outputs"]
            crossing.hand_over(engine, buffer_id, engine._phase1_buffer(buffer_id), outputs[buffer_id])
            outputs[buffer_id] = ()  # nothing for DualPipeV's own hand-over to trip on

    def _backward(self, original: Original, engine: Any, buffer_id: int) -> None:
        claim_gradients(engine, buffer_id)
        original(engine, buffer_id)
        engine.grad_layer = None

    def _dual_forward(self, original: Original, engine: Any, buffer_id: int, phase: int) -> None:
        original(engine, buffer_id, phase)
        if phase == 0 and engine._is_last_rank():
            self._crossing(engine).restore_inputs(engine, engine._phase1_buffer(buffer_id))

    def _dual_backward(self, original: Original, engine: Any, buffer_id: int, phase: int) -> None:
        if phase == 0 and engine._is_last_rank():
            next_buffer_id = engine._phase1_buffer(buffer_id)
            self._crossing(engine).hand_back(engine, buffer_id, next_buffer_id)
            engine.pipe_buffers["inputs"][next_buffer_id] = ()
        original(engine, buffer_id, phase)

    def _dual_transfer(self, ours: Callable[..., None], _: Original, engine: Any, buffer_id: int, phase: int) -> None:
        self._crossing(engine).transfer(ours, engine, buffer_id, phase)

    def _dual_commit(self, original: Original, engine: Any) -> None:
        self._crossing(engine).stage.commit(together=True)
        original(engine)


def _refuse_untrained_checkpoint(engine: Any, buffer_id: int) -> None:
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
