"""Make ZeRO-2 add each micro-batch's gradient to the sum, instead of replacing the sum."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.zero import Zero
from . import seams


def _probe() -> None:
    seams.EPILOGUE.expect(uses=["averaged_gradients"])
    names = seams.EPILOGUE.operands()
    if "all_grad_tensors" not in names:
        seams.EPILOGUE.expect(uses=["add_"])
        raise NotNeeded("the epilogue adds each micro-batch to the gradients that the step reads")
    looks_there_first = names.index("all_grad_tensors") < names.index("averaged_gradients")
    if looks_there_first or "_use_compact_grad_partition_buffer" in names:
        raise NotNeeded("the epilogue looks for the sum where it keeps it")


def _add_to_sums(original: Original, optimizer: Zero) -> Any:
    # The epilogue looks in `averaged_gradients` to learn whether a sum has begun, but keeps it in `all_grad_tensors`.
    results = optimizer.averaged_gradients
    begun = {i: sums for i, sums in optimizer.all_grad_tensors.items() if sums is not None and results.get(i) is None}
    if begun:
        PATCH.changed_results("each step used only its last micro-batch")
    results.update(begun)
    try:
        return original(optimizer)
    finally:
        results.update({i: None for i, sums in begun.items() if results[i] is sums})


PATCH = Patch(
    id="zero-accumulation",
    fault="ZeRO-2 keeps only the last micro-batch of each step",
    affected=">=0.17.6,<0.18.3",
    silent=True,
    configs=({"zero_stage": (2,), "offload": (False,), "accumulation": (True,)},),
    probe=_probe,
    handlers=(Handler(seams.EPILOGUE, _add_to_sums),),
)
