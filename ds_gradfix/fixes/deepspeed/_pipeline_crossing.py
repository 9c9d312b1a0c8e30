"""A pipeline engine's use of the stage boundary: its connection, and its send and receive instructions."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch

from ...boundary.slices import Slices
from ...boundary.stage import Arrival, Seeds, Stage
from ...boundary.transport import DistributedTransport
from ...errors import BoundaryError, GradfixError, PatchError, PeerError

ATTRIBUTE = "_gradfix_crossing"


def connect(patch_id: str, engine: Any) -> None:
    """Every stage of the pipeline must call this at the same point."""
    pipeline = [engine.grid.stage_to_global(stage) for stage in range(engine.num_stages)]
    setattr(engine, ATTRIBUTE, Crossing(engine, DistributedTransport(patch_id, pipeline, torch.device(engine.device))))


def disconnect(destroy: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if crossing := vars(engine).get(ATTRIBUTE):
        crossing.close()
    return destroy(engine, *args, **kwargs)


def claim_gradients(engine: Any, buffer_id: int) -> None:
    """DeepSpeed keeps one micro-batch's gradients; a schedule may receive several before it uses the first."""
    crossing = vars(engine).get(ATTRIBUTE)
    if crossing is not None and buffer_id in crossing.gradients:
        engine.grad_layer = crossing.gradients.pop(buffer_id)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    """DeepSpeed's backward instruction drops whatever is not a float."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Crossing:
    """Holds no reference to the engine, which would keep it alive until the next garbage collection.

    `phase` is DualPipeV's: there each rank has two stages, the second of which sends towards rank 0, and transfers
    wait for a commit instruction.
    """

    def __init__(self, engine: Any, transport: DistributedTransport) -> None:
        self.stage = Stage(transport, f"stage {engine.stage_id} (rank {engine.global_rank})")
        self.gradients: dict[int, list[torch.Tensor]] = {}
        self._transport = transport
        self._arrivals: dict[int, tuple[Any, Arrival]] = {}
        self._activation_slices: Slices | None = None
        self._gradient_slices: Slices | None = None
        self._keeps_outputs = True
        self._transfers_left = 0
        self._failure = ""
        stages = (engine.stage_id - 1, engine.stage_id + 1)
        self._neighbours = [engine.grid.stage_to_global(s) if 0 <= s < engine.num_stages else -1 for s in stages]

    def close(self) -> None:
        """DeepSpeed lets a destroyed engine run on, so the next schedule connects again."""
        self.stage = Stage(self._transport, self.stage.name)
        self._transport.close()

    @contextlib.contextmanager
    def schedule(self, engine: Any, micro_batches: int, phases: int, keep_outputs: bool) -> Iterator[None]:
        if self._failure:
            raise PeerError(f"this pipeline cannot go on, because its stages are out of step: {self._failure}")
        self._transport.open()
        directions = 2 if torch.is_grad_enabled() else 1
        self._transfers_left = micro_batches * phases * directions * sum(peer >= 0 for peer in self._neighbours)
        # Slicing happens in transit, so every forward and backward instruction, stock or not, sees whole tensors.
        partitioned = engine.is_pipe_partitioned, engine.is_grad_partitioned
        self._activation_slices, self._gradient_slices = (
            Slices(engine.grid.get_slice_parallel_group()) if flag else None for flag in partitioned
        )
        engine.is_pipe_partitioned = engine.is_grad_partitioned = False
        self._keeps_outputs = keep_outputs
        try:
            for peer in self._neighbours[:phases]:
                if peer >= 0:
                    self.stage.expect_activations(peer, micro_batches)
            yield
            self.stage.finish()
        except BaseException as error:
            self._give_up(error)
            raise
        finally:
            engine.is_pipe_partitioned, engine.is_grad_partitioned = partitioned
            self._transport.note_end_of_schedule()
            self._keeps_outputs = True
            self._arrivals.clear()
            self.gradients.clear()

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

    def transfer(self, instruction: Callable[..., None], *args: Any) -> None:
        """Run one of the four methods that follow."""
        instruction(self, *args)
        self._transfers_left -= 1

    def send_activations(self, engine: Any, buffer_id: int, phase: int | None = None) -> None:
        outputs, slices = engine.pipe_buffers["outputs"], self._activation_slices
        self.stage.send_activations(buffer_id, self._later(phase), outputs[buffer_id], slices, self._keeps_outputs)
        stock_frees_them = slices is not None or (phase is not None and not torch.is_grad_enabled())
        if stock_frees_them or not self._keeps_outputs:
            outputs[buffer_id] = None

    def receive_activations(self, engine: Any, buffer_id: int, phase: int | None = None) -> None:
        deliver = functools.partial(self._deliver_inputs, engine, buffer_id)
        self.stage.receive_activations(buffer_id, self._earlier(phase), deliver, self._activation_slices)

    def send_gradients(self, engine: Any, buffer_id: int, phase: int | None = None) -> None:
        self.stage.send_gradients(buffer_id, self._earlier(phase), self._gradient_slices)
        engine.pipe_buffers["inputs"][buffer_id] = None
        self._arrivals.pop(buffer_id, None)

    def receive_gradients(self, engine: Any, buffer_id: int, phase: int | None = None) -> None:
        deliver = functools.partial(self._deliver_gradients, engine, buffer_id)
        self.stage.receive_gradients(buffer_id, self._later(phase), deliver, self._gradient_slices)

    def hand_over(self, engine: Any, buffer_id: int, next_buffer_id: int, outputs: Any) -> None:
        self._deliver_inputs(engine, next_buffer_id, self.stage.hand_over(buffer_id, next_buffer_id, outputs))

    def restore_inputs(self, engine: Any, buffer_id: int) -> None:
        engine.pipe_buffers["inputs"][buffer_id] = self._arrivals[buffer_id][0]

    def hand_back(self, engine: Any, buffer_id: int, next_buffer_id: int) -> None:
        self._deliver_gradients(engine, buffer_id, self.stage.hand_back(buffer_id, next_buffer_id))

    def forward(self, engine: Any, buffer_id: int, instruction: Callable[[], None]) -> None:
        """Run DeepSpeed's forward instruction, which can only clone flat tuples, on an object that clones itself."""
        inputs = engine.pipe_buffers["inputs"]
        value, arrival = self._arrivals.pop(buffer_id, (None, None))
        if arrival is None or inputs[buffer_id] is not value:  # loaded data, or a subclass has changed the inputs
            instruction()
            return
        inputs[buffer_id] = arrival
        try:
            instruction()
        finally:
            inputs[buffer_id] = value
        if arrival.changed_a_twin():
            raise BoundaryError(
                f"{self.stage.name} changed an input in place that shared its memory with another input on the stage "
                "before. Here they are separate tensors, so the result would differ: clone it before the change."
            )

    def refuse_stock_partitioning(self, engine: Any) -> None:
        if engine.is_pipe_partitioned or engine.is_grad_partitioned:
            raise PatchError(
                f"{type(engine).__module__} runs pipeline instructions without PipelineEngine._exec_schedule, which "
                "pipeline-boundary needs under tensor parallelism. Set pipe_partitioned and grad_partitioned to false."
            )

    def _earlier(self, phase: int | None) -> int:
        return int(self._neighbours[phase or 0])

    def _later(self, phase: int | None) -> int:
        return int(self._neighbours[1 - (phase or 0)])

    def _deliver_inputs(self, engine: Any, buffer_id: int, arrival: Arrival) -> None:
        value = engine.pipe_buffers["inputs"][buffer_id] = arrival.value()
        self._arrivals[buffer_id] = value, arrival

    def _deliver_gradients(self, engine: Any, buffer_id: int, seeds: Seeds) -> None:
        """Leave only the outputs that got a gradient, so that any backward instruction finds matching pairs."""
        engine.pipe_buffers["outputs"][buffer_id] = tuple(map(_as_real, seeds.outputs))
        engine.grad_layer = self.gradients[buffer_id] = list(map(_as_real, seeds.gradients))
