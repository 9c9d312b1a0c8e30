"""Clip a pipeline's fp32 gradients by the norm of all its stages."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch, shape


class _Overridden:
    """An object with some attributes replaced."""

    def __init__(self, real: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def install(edits: Edits) -> None:
    import torch
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime import utils
    from deepspeed.runtime.pipe.topology import PipelineParallelGrid

    if "ds_pipe_replicated" in shape.words(utils.clip_grad_norm_):
        raise NotNeeded("clipping knows about pipelines in this build")
    selects = ["get_model_parallel_rank", "is_model_parallel_parameter"]
    shape.expect(utils, "clip_grad_norm_", uses=selects, takes=["parameters", "max_norm", "norm_type", "mpu"])

    def clip(
        original: Callable[..., Any], parameters: Any, max_norm: float, norm_type: Any = 2, mpu: Any = None
    ) -> Any:
        if not isinstance(mpu, PipelineParallelGrid) or mpu.get_pipe_parallel_world_size() == 1:
            return original(parameters, max_norm, norm_type, mpu)
        first_slice = mpu.get_slice_parallel_rank() == 0

        def counted_here(parameter: Any) -> bool:
            is_tied_copy = getattr(parameter, "ds_pipe_replicated", False)
            return not is_tied_copy and (first_slice or utils.is_model_parallel_parameter(parameter))

        # DeepSpeed scales every gradient, but counts only those of rank 0 and those marked as sharded.
        # So no rank claims to be 0, and the mark goes on exactly those that this rank should count.
        marked = [
            _Overridden(parameter, model_parallel=counted_here(parameter), tensor_model_parallel=False)
            for parameter in ([parameters] if isinstance(parameters, torch.Tensor) else parameters)
        ]
        if all(parameter.grad is None for parameter in marked):  # it must still join the sum
            zero = torch.zeros(1, device=get_accelerator().current_device_name())
            marked.append(_Overridden(zero, grad=zero))
        return original(marked, max_norm, norm_type, _Overridden(mpu, get_model_parallel_rank=lambda: 1))

    edits.wrap(utils, "clip_grad_norm_", clip)


PATCH = Patch(
    id="pipeline-clip-norm",
    fault="fp32 gradient clipping in a pipeline takes the norm of the first stage alone",
    affected="",
    install=install,
    silent=True,
    changes_numbers="a pipeline that clips fp32 gradients now uses the norm of all stages, which is larger",
    configs=({"zero_stage": (0,), "precision": ("fp32",), "clipping": (True,)},),
    only_if="the model is a PipelineModule with two or more stages",
)
