"""Make ZeRO-2 add each micro-batch's gradient to the sum, instead of replacing the sum."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch


def _add_to_sums(original: Callable[..., Any], optimizer: Any) -> Any:
    # The epilogue looks in `averaged_gradients` to learn whether a sum has begun, but keeps it in `all_grad_tensors`.
    results = optimizer.averaged_gradients
    begun = {i: sums for i, sums in optimizer.all_grad_tensors.items() if sums is not None and results.get(i) is None}
    results.update(begun)
    try:
        return original(optimizer)
    finally:
        results.update({i: None for i, sums in begun.items() if results[i] is sums})


def _looks_in_the_wrong_place(epilogue: Any) -> bool:
    from ...registry.shape import layers

    for layer in layers(epilogue):
        names = getattr(getattr(layer, "__code__", None), "co_names", ())  # in order of first use
        if "all_grad_tensors" in names and "_use_compact_grad_partition_buffer" not in names:
            return names.index("averaged_gradients") < names.index("all_grad_tensors")
    return False


def install(edits: Edits) -> None:
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    from ...registry.shape import expect

    name = "independent_gradient_partition_epilogue"
    if not _looks_in_the_wrong_place(expect(DeepSpeedZeroOptimizer, name, uses=["averaged_gradients"])):
        raise NotNeeded("the epilogue already adds each micro-batch to the sum")
    edits.wrap(DeepSpeedZeroOptimizer, name, _add_to_sums)


PATCH = Patch(
    id="zero-accumulation",
    fault="ZeRO-2 keeps only the last micro-batch of each step",
    affected=">=0.17.6,<0.18.3",
    fixed_in="0.18.3",
    install=install,
    silent=True,
    changes_numbers="with ZeRO-2 and accumulation, every micro-batch now counts, so gradients are larger",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/7718",),
    configs=({"zero_stage": (2,), "offload": (False,), "accumulation": (True,)},),
)
