"""The functions of neuronx-distributed that patches handle. Each order is outermost first."""

from __future__ import annotations

import importlib.util

from ...registry import NotNeeded, Seam

_MODEL = "neuronx_distributed.pipeline.model:NxDPPModel"

RECEIVE = Seam("neuronx_distributed.pipeline.comm:recv_from")
CREATE_SCHEDULE = Seam(f"{_MODEL}.create_schedule")
RECEIVE_INPUTS = Seam(f"{_MODEL}._fwd_preprocess_task", order=("neuron-frozen-stage", "neuron-recv-requires-grad"))
FORWARD = Seam(f"{_MODEL}._fwd_step_task")
SEND_OUTPUTS = Seam(f"{_MODEL}._fwd_postprocess_task")
RECEIVE_GRADIENTS = Seam(f"{_MODEL}._bwd_preprocess_task")
BACKWARD = Seam(f"{_MODEL}._bwd_step_task")
SEND_GRADIENTS = Seam(f"{_MODEL}._bwd_postprocess_task", order=("neuron-unused-input", "neuron-frozen-stage"))


def expect_a_pipeline() -> None:
    if importlib.util.find_spec("neuronx_distributed.pipeline") is None:
        raise NotNeeded("this release has no pipeline")
