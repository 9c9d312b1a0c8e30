"""Let the unfused fp16 optimizer see which gradients are tied copies, and which are shards, when it takes the norm."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch, shape

MARKS = ("ds_pipe_replicated", "model_parallel", "tensor_model_parallel")


def _with_marked_gradients(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    for group in optimizer.fp16_groups if optimizer.mpu is not None else ():
        for parameter in group:
            for mark in MARKS:
                if parameter.grad is not None and getattr(parameter, mark, False):
                    setattr(parameter.grad, mark, True)
    return original(optimizer, *args, **kwargs)


def install(edits: Edits) -> None:
    from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

    shape.expect(FP16_UnfusedOptimizer, "step", uses=["get_weight_norm", "fp16_groups"])
    edits.wrap(FP16_UnfusedOptimizer, "step", _with_marked_gradients)


PATCH = Patch(
    id="pipeline-fp16-clip",
    fault="fp16 clipping without ZeRO counts a tied weight on each of its stages, and only one tensor-parallel shard",
    affected="",
    install=install,
    silent=True,
    changes_numbers="half-precision clipping without ZeRO now counts tied weights once, and every shard",
    configs=({"precision": ("fp16", "bf16"), "zero_stage": (0,), "clipping": (True,)},),
    only_if="the model has tied pipeline weights or tensor-parallel shards, and the optimizer is not FusedAdam",
)
