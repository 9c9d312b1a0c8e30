"""Clip a pipeline's fp32 gradients by the norm of all its stages."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from .._overrides import Overridden
from ..norms.stand_ins import TAKES, listed
from . import seams


def _probe() -> None:
    if "ds_pipe_replicated" in seams.CLIP.words():
        raise NotNeeded("clipping knows about pipelines in this build")
    selects = ["get_model_parallel_rank", "is_model_parallel_parameter"]
    seams.CLIP.expect(uses=selects, takes=TAKES)


def _clip(original: Original, parameters: Any, max_norm: float, norm_type: Any = 2, mpu: Any = None) -> Any:
    from deepspeed.runtime.pipe.topology import PipelineParallelGrid

    if not isinstance(mpu, PipelineParallelGrid) or mpu.get_pipe_parallel_world_size() == 1:
        return original(parameters, max_norm, norm_type, mpu)
    # DeepSpeed scales every gradient, but counts only those of rank 0 and those marked as sharded.
    # So no rank claims to be 0, and the mark goes on exactly those that this rank should count.
    marked = _marked_for_counting(parameters, first_slice=mpu.get_slice_parallel_rank() == 0)
    norm = original(marked, max_norm, norm_type, Overridden(mpu, get_model_parallel_rank=lambda: 1))
    if norm > max_norm:  # cheap: DeepSpeed has just waited for the device, to copy `max_norm` there
        PATCH.changed_results()
    return norm


def _marked_for_counting(parameters: Any, first_slice: bool) -> list[Overridden]:
    import torch
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.utils import is_model_parallel_parameter

    def counted_here(parameter: torch.Tensor) -> bool:
        is_tied_copy = getattr(parameter, "ds_pipe_replicated", False)
        return not is_tied_copy and (first_slice or is_model_parallel_parameter(parameter))

    marked = [
        Overridden(parameter, grad=parameter.grad, model_parallel=counted_here(parameter), tensor_model_parallel=False)
        for parameter in listed(parameters)
    ]
    if all(parameter.grad is None for parameter in marked):  # a stage without gradients must still join the sum
        zero = torch.zeros(1, device=get_accelerator().current_device_name())
        marked.append(Overridden(zero, grad=zero))
    return marked


PATCH = Patch(
    id="pipeline-clip-norm",
    fault="fp32 gradient clipping in a pipeline takes the norm of the first stage alone",
    silent=True,
    changes_numbers="a pipeline that clips fp32 gradients now uses the norm of all stages, which is larger",
    configs=({"zero_stage": (0,), "precision": ("fp32",), "clipping": (True,)},),
    only_if="the model is a PipelineModule with two or more stages",
    probe=_probe,
    handlers=(Handler(seams.CLIP, _clip),),
)
