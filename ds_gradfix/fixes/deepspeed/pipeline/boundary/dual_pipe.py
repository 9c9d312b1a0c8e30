"""DualPipeV's instructions. Its transfers wait for a commit, and its pipeline turns around on the last rank."""

from __future__ import annotations

from typing import Callable

from .....registry import Original
from .....views.pipeline import DualPipeEngine
from .crossing import CROSSING, Crossing


def _queued(instruction: Callable[[Crossing, DualPipeEngine, int, int], None]) -> Callable[..., None]:
    def handler(_: Original, engine: DualPipeEngine, buffer_id: int, phase: int) -> None:
        instruction(CROSSING.of(engine), engine, buffer_id, phase)

    return handler


send_activations = _queued(Crossing.send_activations)
receive_activations = _queued(Crossing.receive_activations)
send_gradients = _queued(Crossing.send_gradients)
receive_gradients = _queued(Crossing.receive_gradients)


def commit(original: Original, engine: DualPipeEngine) -> None:
    CROSSING.of(engine).stage.commit(together=True)
    original(engine)


def forward(original: Original, engine: DualPipeEngine, buffer_id: int, phase: int) -> None:
    original(engine, buffer_id, phase)
    if phase == 0 and engine._is_last_rank():
        CROSSING.of(engine).restore_inputs(engine, engine._phase1_buffer(buffer_id))


def backward(original: Original, engine: DualPipeEngine, buffer_id: int, phase: int) -> None:
    if phase == 0 and engine._is_last_rank():
        next_buffer_id = engine._phase1_buffer(buffer_id)
        CROSSING.of(engine).hand_back(engine, buffer_id, next_buffer_id)
        engine.pipe_buffers["inputs"][next_buffer_id] = ()
    original(engine, buffer_id, phase)
