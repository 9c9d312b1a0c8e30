"""Under context parallelism, weigh each rank's part of a masked loss by its share of the sequence's tokens."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

from ....peers.job import current_job
from ....registry import Field, NotNeeded, Original, Patch, Seam, Target
from .context import mean_over
from .forward import around_loss_step, changing_the_loss, loss_step
from .late_report import LateReport


def _probe() -> None:
    if not Target("megatron.core.parallel_state:get_context_parallel_group").exists():  # Megatron-DeepSpeed's copy
        raise NotNeeded("this build has no context parallelism")
    if "all_reduce" in loss_step().words():
        raise NotNeeded("the schedule adds up the ranks' counts")
    loss_step().expect(takes=["config", "collect_non_loss_data"], uses=["calculate_per_token_loss", "num_tokens"])


def _weigh(group: Any, results: Sequence[Any]) -> Sequence[Any]:
    """The schedule goes on to divide by this rank's own count."""
    import torch

    if len(results) != 3 or not torch.is_tensor(results[1]) or not results[0].requires_grad:
        return results
    loss, count, report = results
    own = count.to(loss.device, non_blocking=True)
    mean = mean_over(group, own)
    share = (own / mean).masked_fill(mean == 0, 1)
    _REPORT.of(current_job()).note(share != 1)
    return loss * share.reshape(()), count, report


def _weigh_the_parts(seam: Seam, original: Original, *args: Any, **kwargs: Any) -> Any:
    config = seam.by_name(args, kwargs)["config"]
    # Hybrid and dynamic context parallelism have a group for each sample.
    has_own_groups = any(getattr(config, f"{kind}_context_parallel", False) for kind in ("hybrid", "dynamic"))
    if config.context_parallel_size == 1 or config.calculate_per_token_loss or has_own_groups:
        return original(*args, **kwargs)
    from megatron.core import parallel_state

    group = parallel_state.get_context_parallel_group(check_initialized=False)
    return changing_the_loss(seam, partial(_weigh, group), original)(*args, **kwargs)


PATCH: Patch = Patch(
    id="megatron-context-token-count",
    fault="under context parallelism, each rank divides a masked loss by its own count of tokens",
    affected=">=0.13",
    silent=True,
    changes_numbers="under context parallelism, all tokens of a micro-batch weigh the same, whichever rank has them",
    configs=({"context_parallel": (True,), "per_token_loss": (False,)},),
    only_if="the loss mask is uneven, as in fine-tuning",
    protocol=1,
    probe=_probe,
    handlers=around_loss_step(_weigh_the_parts),
)
_REPORT = Field(PATCH.id, lambda job: LateReport(partial(PATCH.changed_results, on_every_rank=False)))
