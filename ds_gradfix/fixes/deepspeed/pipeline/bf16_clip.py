"""Let the bf16 optimizer measure and clip the gradients that only other replicas produced."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, Original, Patch
from ....views.optimizers import Bf16Optimizer
from ..precision import seams


def _probe() -> None:
    seams.BF16_GRADS_FOR_NORM.expect(uses=["fp32_groups_has_gradients"])
    seams.BF16_STEP.expect(uses=["get_grads_for_norm"])


def _with_every_gradient(original: Original, optimizer: Bf16Optimizer, *args: Any, **kwargs: Any) -> Any:
    # The flags record this rank's backward passes. By now the buffers hold all replicas' sums, or harmless zeros.
    overlooked = []  # for each buffer that stock would skip, whether it holds a gradient
    for flags, buffers in zip(optimizer.fp32_groups_has_gradients, optimizer.fp32_groups_gradients):
        if optimizer.clip_grad > 0 and not all(flags):
            overlooked += [buffer.any() for flag, buffer in zip(flags, buffers) if not flag]
        flags[:] = [True] * len(flags)
    result = original(optimizer, *args, **kwargs)
    if overlooked and optimizer._global_grad_norm > optimizer.clip_grad and sum(overlooked):
        PATCH.changed_results("clipping skipped gradients that only other replicas produced", on_every_rank=False)
    return result


def _never_empty(original: Original, optimizer: Bf16Optimizer, *args: Any, **kwargs: Any) -> Any:
    """A stage that holds only copies of tied weights has nothing to count, but must join the sum."""
    found = original(optimizer, *args, **kwargs)
    if isinstance(found, tuple) and not found[0] and optimizer.fp32_groups_gradients_flat:
        PATCH.acted()
        found[0].append(optimizer.fp32_groups_gradients_flat[0].new_zeros(1))
    return found


PATCH = Patch(
    id="pipeline-bf16-clip",
    fault="bf16 clipping skips a gradient on the replicas whose own micro-batches did not reach the parameter",
    silent=True,
    configs=({"precision": ("bf16",), "zero_stage": (0, 1), "clipping": (True,)},),
    only_if="replicas differ in which parameters get a gradient",
    probe=_probe,
    handlers=(Handler(seams.BF16_STEP, _with_every_gradient), Handler(seams.BF16_GRADS_FOR_NORM, _never_empty)),
)
