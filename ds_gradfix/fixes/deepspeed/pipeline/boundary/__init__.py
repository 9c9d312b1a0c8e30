"""Replace DeepSpeed's guesses about what crosses a stage with a description of it."""

from __future__ import annotations

from .....boundary import PROTOCOL
from .....registry import Conflict, Handler, Patch, lazy_module
from .. import seams
from .rivals import rival_in

_handlers = lazy_module(f"{__name__}.handlers")
_dual_pipe = lazy_module(f"{__name__}.dual_pipe")
_TRANSFERS = (
    Handler(seams.SEND_ACTIVATIONS, _handlers.send_activations),
    Handler(seams.RECEIVE_ACTIVATIONS, _handlers.receive_activations),
    Handler(seams.SEND_GRADIENTS, _handlers.send_gradients),
    Handler(seams.RECEIVE_GRADIENTS, _handlers.receive_gradients),
)
_DUAL_TRANSFERS = (
    Handler(seams.DUAL_SEND_ACTIVATIONS, _dual_pipe.send_activations),
    Handler(seams.DUAL_RECEIVE_ACTIVATIONS, _dual_pipe.receive_activations),
    Handler(seams.DUAL_SEND_GRADIENTS, _dual_pipe.send_gradients),
    Handler(seams.DUAL_RECEIVE_GRADIENTS, _dual_pipe.receive_gradients),
)


def _probe() -> None:
    seams.RUN_SCHEDULE.expect(uses=["_INSTRUCTION_MAP"], takes=["pipe_schedule"])
    if conflict := rival_in(seams.RUN_SCHEDULE.owner()._INSTRUCTION_MAP):
        raise Conflict(conflict)
    for transfer in _TRANSFERS:
        transfer.seam.expect(uses=["pipe_buffers", "p2p"], takes=["buffer_id"])
    seams.FORWARD.expect(uses=["pipe_buffers", "inputs", "outputs", "clone"])
    seams.BACKWARD.expect(uses=["pipe_buffers", "outputs", "grad_layer"])
    if seams.DUAL_FORWARD.exists():
        for transfer in _DUAL_TRANSFERS:
            transfer.seam.expect(uses=["_queue_p2p"], takes=["buffer_id", "phase"])
        for seam in (seams.DUAL_FORWARD, seams.DUAL_BACKWARD):
            seam.expect(uses=["_is_last_rank", "_phase1_buffer"], takes=["buffer_id", "phase"])
        seams.DUAL_COMMIT.expect(uses=["batch_isend_irecv"])


PATCH = Patch(
    id="pipeline-boundary",
    fault="masks, position ids, unused outputs and frozen stages crash a pipeline; some tensors get wrong gradients",
    silent=True,
    changes_numbers="only if a complex tensor, a tensor-parallel shard, or an integer tensor before a float one, "
    "crosses between stages",
    configs=({"zero_stage": (0, 1)},),
    only_if="a PipelineModule passes anything but differentiable floats of fixed shape between stages",
    protocol=PROTOCOL,
    probe=_probe,
    handlers=(
        Handler(seams.INIT, _handlers.connect),
        Handler(seams.RUN_SCHEDULE, _handlers.run_schedule),
        Handler(seams.RESET_SHAPES, _handlers.reset_shapes),
        Handler(seams.FORWARD, _handlers.forward),
        Handler(seams.BACKWARD, _handlers.backward),
        *_TRANSFERS,
        Handler(seams.DUAL_FORWARD, _dual_pipe.forward),
        Handler(seams.DUAL_BACKWARD, _dual_pipe.backward),
        Handler(seams.DUAL_COMMIT, _dual_pipe.commit),
        *_DUAL_TRANSFERS,
    ),
)
