"""Smooth the labels over the whole vocabulary, and not over one tensor-parallel rank's share of it."""

from __future__ import annotations

from functools import partial
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Seam, Unrecognised
from .. import seams
from ..peers import await_peers


def _is_home(seam: Seam) -> bool:
    """The old module may still pass the class on."""
    return seam.exists() and seam.path.startswith(f"{seam.owner().__module__}:")


def _probe() -> None:
    homes = list(filter(_is_home, seams.CROSS_ENTROPY))
    if not homes:
        raise Unrecognised("_VocabParallelCrossEntropy does not exist")
    if "global_vocab_size" in homes[0].words():
        raise NotNeeded("it smooths over the whole vocabulary")
    homes[0].expect(takes=["label_smoothing"], uses=["vocab_size", "mean_log_probs", "mean", "save_for_backward"])
    if homes[0].operands().count("all_reduce") > 3:
        raise Unrecognised("the cross-entropy has a collective that may mend the smoothing")


def _smooth(seam: Seam, original: Original, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    import torch.distributed as dist
    from megatron.core import parallel_state

    arguments = seam.by_name(args, kwargs, after=1)
    if not (share := arguments.get("label_smoothing")):
        return original(ctx, *args, **kwargs)
    group = arguments.get("tp_group") or parallel_state.get_tensor_model_parallel_group()
    if group.size() == 1:
        return original(ctx, *args, **kwargs)
    await_peers(group)
    PATCH.changed_results(on_every_rank=False)
    loss = original(ctx, **{**arguments, "label_smoothing": 0.0})
    log_sums = ctx.to_save[0].log().sum(-1)  # of the probabilities
    dist.all_reduce(log_sums, group=group)
    ctx.label_smoothing, ctx.vocab_size = share, ctx.vocab_size * group.size()  # with these, backward is right
    spread = share * ctx.vocab_size / (ctx.vocab_size - 1)
    return (1 - spread) * loss - spread * log_sums / ctx.vocab_size


PATCH: Patch = Patch(
    id="megatron-label-smoothing",
    fault="label smoothing takes one tensor-parallel rank's share for the whole vocabulary",
    silent=True,
    changes_numbers="labels are smoothed over the whole vocabulary",
    configs=({"tensor_parallel": (True,)},),
    only_if="the script passes label_smoothing to vocab_parallel_cross_entropy",
    protocol=1,
    probe=_probe,
    handlers=tuple(
        Handler(seam, partial(_smooth, seam), needed=partial(_is_home, seam)) for seam in seams.CROSS_ENTROPY
    ),
)
