"""Make the unfused half-precision wrapper unscale and clip sparse gradients too."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.optimizers import UnfusedOptimizer
from . import seams


def _probe() -> None:
    if "is_sparse" in seams.UNFUSED_UNSCALE.words():
        raise NotNeeded("FP16_UnfusedOptimizer knows about sparse gradients in this build")
    seams.UNFUSED_UNSCALE.expect(uses=["fp32_groups", "combined_scale", "data", "mul_"])


def _scale_values(original: Original, wrapper: UnfusedOptimizer, *args: Any, **kwargs: Any) -> float:
    masters = [master for group in wrapper.fp32_groups for master in group]
    sparse = [(master, master.grad) for master in masters if master.grad is not None and master.grad.is_sparse]
    for master, _ in sparse:  # so that they are scaled once, whatever this release of torch does with `.data`
        master.grad = None
    divisor = original(wrapper, *args, **kwargs)
    for master, gradient in sparse:
        master.grad = gradient * (1 / divisor)
    if sparse and divisor != 1:
        PATCH.changed_results(f"sparse gradients were not divided by {divisor:,.6g}", on_every_rank=False)
    return divisor


PATCH = Patch(
    id="engine-sparse-unscale",
    fault="half precision without ZeRO neither removes the loss scale from sparse gradients nor clips them",
    silent=True,
    configs=(
        {"zero_stage": (0,), "precision": ("fp16",)},
        {"zero_stage": (0,), "precision": ("bf16",), "clipping": (True,)},
    ),
    only_if="the model has an embedding with sparse=True",
    probe=_probe,
    handlers=(Handler(seams.UNFUSED_UNSCALE, _scale_values),),
)
