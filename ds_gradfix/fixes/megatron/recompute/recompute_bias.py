"""Let a recomputed function return one of its parameters, as an MLP returns its bias."""

from __future__ import annotations

from typing import Any, Callable

from ....registry import Handler, Original, Patch
from .. import seams
from ..backward import without_parameters


def _probe() -> None:
    seams.CHECKPOINT.expect(starts_with=["function", "distribute_saved_activations"], uses=["CheckpointFunction"])


def _checkpoint(original: Original, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    if not torch.is_grad_enabled():
        return original(function, *args, **kwargs)

    def guarded(*inputs: Any) -> Any:
        outputs = function(*inputs)
        each = outputs if isinstance(outputs, tuple) else (outputs,)
        # The recomputation returns the parameter itself, which is how it gets its gradient.
        if torch.is_grad_enabled() or not any(isinstance(output, torch.nn.Parameter) for output in each):
            return outputs
        PATCH.acted()
        return without_parameters(outputs)

    return original(guarded, *args, **kwargs)


PATCH = Patch(
    id="megatron-recompute-bias",
    fault="backward never ends when a recomputed MLP has a bias",
    configs=({"recomputes_mlp": (True,), "linear_bias": (True,)},),
    only_if="the MLP returns its bias as a parameter, as Megatron-Core's own layers do",
    probe=_probe,
    handlers=(Handler(seams.CHECKPOINT, _checkpoint),),
)
