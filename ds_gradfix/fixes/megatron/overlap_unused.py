"""Let `overlap_grad_reduce` cope with parameters that a step, or a rank, does not use."""

from __future__ import annotations

from ...registry import Edits, Patch

PATCH_ID = "megatron-overlap-unused"


def install(edits: Edits) -> None:
    from ._ordered_reduction import OrderedReduction

    OrderedReduction(PATCH_ID).install(edits)


PATCH = Patch(
    id=PATCH_ID,
    fault="overlap_grad_reduce asserts, or sums the wrong buckets, when ranks or steps use different parameters",
    affected=">=0.4",
    install=install,
    silent=True,
    changes_numbers="with overlap_grad_reduce, ranks that use different parameters no longer mix up their buckets",
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/1150",),
    only_if="overlap_grad_reduce is on, and a step or a rank skips some parameters or uses them in another order",
)
