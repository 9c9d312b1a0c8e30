"""Stop a job that asks for a per-token loss, and whose loss function returns no count of tokens."""

from __future__ import annotations

from typing import Any, Sequence

from ....errors import GradfixError
from ....registry import NotNeeded, Original, Patch, Seam
from .forward import around_loss_step, changing_the_loss, loss_step


def _probe() -> None:
    if "calculate_per_token_loss" not in loss_step().words():
        raise NotNeeded("it has no per-token loss")
    loss_step().expect(takes=["config", "collect_non_loss_data"], uses=["num_tokens"])


def _refuse_pair(results: Sequence[Any]) -> Sequence[Any]:
    from megatron.core import parallel_state

    if len(results) != 2 or not getattr(results[0], "requires_grad", False):
        return results
    if (ranks := parallel_state.get_data_parallel_world_size(with_context_parallel=True)) > 1:
        PATCH.acted()
        raise GradfixError(
            "calculate_per_token_loss is on, and the loss function returns no count of tokens. The gradients of the "
            f"{ranks} replicas would be added up and never divided. Return (summed loss, count, report), or turn the "
            f'setting off. If the script divides by the whole batch itself, list "{PATCH.id}" under disable.'
        )
    return results


def _look_at_the_loss(seam: Seam, original: Original, *args: Any, **kwargs: Any) -> Any:
    is_per_token = seam.by_name(args, kwargs)["config"].calculate_per_token_loss
    return (changing_the_loss(seam, _refuse_pair, original) if is_per_token else original)(*args, **kwargs)


PATCH: Patch = Patch(
    id="megatron-uncounted-tokens",
    fault="with a per-token loss and no count of tokens, the replicas' gradients are added up and never divided",
    silent=True,
    configs=({"per_token_loss": (True,)},),
    only_if="the script's loss function returns two values; the patch then gives an error",
    probe=_probe,
    handlers=around_loss_step(_look_at_the_loss),
)
