"""A pipeline engine's use of the stage boundary: its connection, and its send and receive instructions."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator

import torch

from .....boundary.slices import Slices
from .....boundary.stage import Arrival, Seeds, Stage
from .....boundary.transport import DistributedTransport
from .....errors import BoundaryError, GradfixError, PatchError, PeerError
from .....registry import Field, Original
from .....views.pipeline import InstructionTable, PipelineEngine, as_dual_pipe
from ...engine.lifetime import confirm_peers
from ..state import SENT_OUTPUTS_UNREAD
from . import PATCH
from .rivals import rival_in
from .stock import Stock


def _as_real(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """DeepSpeed's backward instruction drops whatever is not a float."""
    return [torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in tensors]


class Crossing:
    """One engine's connection to its neighbours, which every stage must make at the same point. DeepSpeed lets a
    destroyed engine run on, and its next schedule then makes a new one.

    `phase` is DualPipeV's: there each rank has two stages, the second of which sends towards rank 0.
    """

    def __init__(self, engine: PipelineEngine) -> None:
        confirm_peers(engine)
        pipeline = [engine.grid.stage_to_global(stage) for stage in range(engine.num_stages)]
        self._transport = DistributedTransport(PATCH.id, pipeline, torch.device(engine.device))
        self._neighbours = [-1, *pipeline, -1][engine.stage_id : engine.stage_id + 3 : 2]  # earlier and later, or -1
        self.phases = 1 if as_dual_pipe(engine) is None else 2
        name = f"stage {engine.stage_id} (rank {engine.global_rank})"
        self.stage = Stage(self._transport, name, in_band=not self._transport.carries_frames)
        self.stock = Stock(engine, self.phases)
        self.gradients: dict[int, list[torch.Tensor]] = {}
        self._arrivals: dict[int, tuple[Any, Arrival]] = {}
        self._activation_slices: Slices | None = None
        self._gradient_slices: Slices | None = None
        self._checked_table: InstructionTable = {}
        self._keeps_outputs = True
        self._transfers_left = 0
        self._failure = ""

    def close(self) -> None:
        self.stage = Stage(self._transport, self.stage.name)  # a posted receive would keep its group alive
        self._transport.close()

    @contextlib.contextmanager
    def schedule(self, engine: PipelineEngine, micro_batches: int) -> Iterator[None]:
        self._refuse_rivals(engine._INSTRUCTION_MAP)
        if self._failure:
            raise PeerError(f"this pipeline cannot go on, because its stages are out of step: {self._failure}")
        self._transport.begin_schedule()
        directions = 2 if torch.is_grad_enabled() else 1
        self._transfers_left = micro_batches * self.phases * directions * sum(peer >= 0 for peer in self._neighbours)
        # Slicing happens in transit, so every forward and backward instruction, stock or not, sees whole tensors.
        partitioned = engine.is_pipe_partitioned, engine.is_grad_partitioned
        self._activation_slices, self._gradient_slices = (
            Slices(engine.grid.get_slice_parallel_group()) if flag else None for flag in partitioned
        )
        engine.is_pipe_partitioned = engine.is_grad_partitioned = False
        self._keeps_outputs = not SENT_OUTPUTS_UNREAD.get(engine)
        try:
            for peer in self._neighbours[: self.phases]:
                if peer >= 0:
                    self.stage.expect_activations(peer, micro_batches)
            yield
            self.stage.finish()
            self.stock.note_slices(self._activation_slices)
            self.stock.note_slices(self._gradient_slices)
        except BaseException as error:
            self._give_up(error)
            raise
        finally:
            engine.is_pipe_partitioned, engine.is_grad_partitioned = partitioned
            self._transport.end_schedule()
            self._keeps_outputs = True
            self._arrivals.clear()
            self.gradients.clear()

    def send_activations(self, engine: PipelineEngine, buffer_id: int, phase: int | None = None) -> None:
        buffers, slices = engine.pipe_buffers["outputs"], self._activation_slices
        outputs, peer = buffers[buffer_id], self._neighbours[not phase]
        self.stage.send_activations(buffer_id, peer, outputs, slices, self._keeps_outputs)
        self.stock.note_outputs(engine, buffer_id, outputs, phase, is_sliced=slices is not None)
        stock_frees_them = slices is not None or (phase is not None and not torch.is_grad_enabled())
        if stock_frees_them or not self._keeps_outputs:
            buffers[buffer_id] = None
        self._transfers_left -= 1

    def receive_activations(self, engine: PipelineEngine, buffer_id: int, phase: int | None = None) -> None:
        deliver = functools.partial(self._deliver_inputs, engine, buffer_id)
        self.stage.receive_activations(buffer_id, self._neighbours[phase or 0], deliver, self._activation_slices)
        self._transfers_left -= 1

    def send_gradients(self, engine: PipelineEngine, buffer_id: int, phase: int | None = None) -> None:
        self.stage.send_gradients(buffer_id, self._neighbours[phase or 0], self._gradient_slices)
        engine.pipe_buffers["inputs"][buffer_id] = None
        self._arrivals.pop(buffer_id, None)
        self._transfers_left -= 1

    def receive_gradients(self, engine: PipelineEngine, buffer_id: int, phase: int | None = None) -> None:
        deliver = functools.partial(self._deliver_gradients, engine, buffer_id)
        self.stage.receive_gradients(buffer_id, self._neighbours[not phase], deliver, self._gradient_slices)
        self._transfers_left -= 1

    def forward(self, instruction: Original, engine: PipelineEngine, buffer_id: int) -> None:
        """Run DeepSpeed's forward instruction, which can only clone flat tuples, on an object that clones itself."""
        inputs = engine.pipe_buffers["inputs"]
        value, arrival = self._arrivals.pop(buffer_id, (None, None))
        if arrival is None or inputs[buffer_id] is not value:  # loaded data, or a subclass has changed the inputs
            instruction(engine, buffer_id)
            return
        inputs[buffer_id] = arrival
        try:
            instruction(engine, buffer_id)
        finally:
            inputs[buffer_id] = value
        if arrival.changed_a_twin():
            raise BoundaryError(
                f"{self.stage.name} changed an input in place that shared its memory with another input on the stage "
                "before. Here they are separate tensors, so the result would differ: clone it before the change."
            )

    def hand_over_at_the_turn(self, engine: PipelineEngine, buffer_id: int) -> None:
        """Pass the outputs on, if DualPipeV has just run the stage whose successor is on this same rank."""
        dual_pipe = as_dual_pipe(engine)
        if dual_pipe is not None and dual_pipe._active_phase == 0 and dual_pipe._is_last_rank():
            buffers, next_buffer_id = engine.pipe_buffers["outputs"], dual_pipe._phase1_buffer(buffer_id)
            arrival = self.stage.hand_over(buffer_id, next_buffer_id, buffers[buffer_id])
            self._deliver_inputs(engine, next_buffer_id, arrival)
            self.stock.note_turn(buffer_id, buffers[buffer_id])
            buffers[buffer_id] = ()  # nothing for DualPipeV's own hand-over to trip on

    def restore_inputs(self, engine: PipelineEngine, buffer_id: int) -> None:
        engine.pipe_buffers["inputs"][buffer_id] = self._arrivals[buffer_id][0]

    def hand_back(self, engine: PipelineEngine, buffer_id: int, next_buffer_id: int) -> None:
        self._deliver_gradients(engine, buffer_id, self.stage.hand_back(buffer_id, next_buffer_id))

    def _refuse_rivals(self, table: InstructionTable) -> None:
        if table != self._checked_table:
            if conflict := rival_in(table):
                raise PatchError(f"pipeline-boundary is in conflict: {conflict}. Remove that, or disable the patch.")
            self._checked_table = dict(table)

    def _give_up(self, error: BaseException) -> None:
        # The stages are still in step if the script's own error came before the first transfer or after the last.
        in_step = not self.stage.has_moved_data or self._transfers_left == 0
        harmless = in_step and not isinstance(error, GradfixError)
        if max(self._neighbours) >= 0:
            own = f"{self.stage.name} failed with {type(error).__name__}: {error}"
            if not harmless:
                self._failure = str(error) if isinstance(error, PeerError) else own
                self._transport.abort(self._failure)
            else:
                self._transport.report(own)
                with contextlib.suppress(PeerError):  # the script's error is the one to raise
                    self.stage.finish()
        self.stage.forget()

    def _deliver_inputs(self, engine: PipelineEngine, buffer_id: int, arrival: Arrival) -> None:
        value = engine.pipe_buffers["inputs"][buffer_id] = arrival.value()
        self._arrivals[buffer_id] = value, arrival

    def _deliver_gradients(self, engine: PipelineEngine, buffer_id: int, seeds: Seeds) -> None:
        """Leave only the outputs that got a gradient, so that any backward instruction finds matching pairs."""
        self.stock.note_gradients(engine, buffer_id, seeds)
        engine.pipe_buffers["outputs"][buffer_id] = tuple(_as_real(seeds.outputs))
        engine.grad_layer = self.gradients[buffer_id] = _as_real(seeds.gradients)


CROSSING = Field(PATCH.id, Crossing, Crossing.close)
