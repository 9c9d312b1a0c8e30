"""Let the bf16 optimizer measure and clip the gradients that only other replicas produced."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch, shape

FLAGS = "fp32_groups_has_gradients"


def _with_every_gradient(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    # The flags record this rank's backward passes. By now the buffers hold all replicas' sums, or harmless zeros.
    for flags in getattr(optimizer, FLAGS):
        flags[:] = [True] * len(flags)
    return original(optimizer, *args, **kwargs)


def _never_empty(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A stage that holds only copies of tied weights has nothing to count, but must join the sum."""
    found = original(optimizer, *args, **kwargs)
    if isinstance(found, tuple) and not found[0] and optimizer.fp32_groups_gradients_flat:
        found[0].append(optimizer.fp32_groups_gradients_flat[0].new_zeros(1))
    return found


def install(edits: Edits) -> None:
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

    shape.expect(BF16_Optimizer, "get_grads_for_norm", uses=[FLAGS])
    shape.expect(BF16_Optimizer, "step", uses=["get_grads_for_norm"])
    edits.wrap(BF16_Optimizer, "step", _with_every_gradient)
    edits.wrap(BF16_Optimizer, "get_grads_for_norm", _never_empty)


PATCH = Patch(
    id="pipeline-bf16-clip",
    fault="bf16 clipping skips a gradient on the replicas whose own micro-batches did not reach the parameter",
    affected="",
    install=install,
    silent=True,
    changes_numbers="only if bf16 gradients are clipped and replicas use different parameters",
    configs=({"precision": ("bf16",), "zero_stage": (0, 1), "clipping": (True,)},),
    only_if="replicas differ in which parameters get a gradient",
)
