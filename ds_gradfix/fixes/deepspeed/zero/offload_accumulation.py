"""Make ZeRO-2 with optimizer offload store the running sum on the host after every micro-batch."""

from __future__ import annotations

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.parameter import Param
from ....views.zero import Zero, as_micro_batch, at_boundary, offloads
from . import seams


def _stores_later_sums() -> bool:
    """Run the method on one number, since the upstream fix only removes an `else` and changes no name in the code."""
    import torch

    host_sum, gradient, scratch = torch.ones(3, 1, device="cpu")
    in_second_micro_batch = seams.ADD_ON_HOST.try_on(
        micro_step_id=1,
        is_gradient_accumulation_boundary=False,
        fp16_master_weights_and_gradients=False,
        low_precision_master_weights_and_grads=False,
        accumulated_grads_in_cpu={0: host_sum},
        grad_position={0: [0, 0, 0, 1]},
        temp_grad_buffer_for_gpu_offload=scratch,
        get_param_id=lambda param: 0,
        get_param_gradient_attribute=lambda param: gradient,
    )
    in_second_micro_batch(gradient)
    return float(host_sum) == 2


def _probe() -> None:
    seams.ADD_ON_HOST.expect(takes=["param"], uses=["grad_position"])
    if "_record_offload_copy" in seams.ADD_ON_HOST.words() or _stores_later_sums():
        raise NotNeeded("the host sum is already stored after every micro-batch")


def _add_then_store(original: Original, optimizer: Zero, param: Param) -> None:
    original(optimizer, param)
    if optimizer.micro_step_id > 0 and not at_boundary(optimizer):
        PATCH.changed_results("each step used only its first and last micro-batch", on_every_rank=False)
        with as_micro_batch(optimizer, 0):
            original(optimizer, param)


PATCH = Patch(
    id="zero-offload-accumulation",
    fault="ZeRO-2 with optimizer offload keeps only the first and last micro-batch of each step",
    affected=">=0.15.2,<0.19.0",
    silent=True,
    configs=({"zero_stage": (2,), "offload": (True,), "middle_micro_batches": (True,)},),
    probe=_probe,
    handlers=(Handler(seams.ADD_ON_HOST, _add_then_store, concerns=offloads),),
)
