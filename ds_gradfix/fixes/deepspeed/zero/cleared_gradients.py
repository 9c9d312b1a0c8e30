"""Let a script drop a backward pass by clearing the gradients, also after ZeRO has moved them into its sums."""

from __future__ import annotations

from ....registry import Patch, Target
from ....views.engine import Engine
from ..engine import seams
from ..passes import events


def _probe() -> None:
    seams.REDUCE.expect(uses=["overlapping_partition_gradients_reduce_epilogue"])
    Target(f"{seams.ENGINE}.is_gradient_accumulation_boundary").expect(uses=["_is_gradient_accumulation_boundary"])


def _report(engine: Engine, stock_applies_them: bool) -> None:
    if stock_applies_them:
        PATCH.changed_results("a backward pass that the script had cleared was still applied", on_every_rank=False)


PATCH: Patch = Patch(
    id="zero-cleared-gradients",
    fault="zero_grad() after a backward pass does not reach ZeRO's sums, so a dropped batch is applied",
    silent=True,
    configs=({"zero_stage": (1, 2, 3)}, {"precision": ("fp16", "bf16")}),
    only_if="the script clears gradients between two backward passes of one step, as a GAN does",
    probe=_probe,
    listeners=(events.sums_cleared.calls(_report), events.clear_in_doubt.calls(lambda engine: PATCH.acted())),
)
