"""Let a non-reentrant checkpoint use frozen weights that ZeRO-3 has released since it recomputed their module."""

from __future__ import annotations

from .....registry import Handler, NotNeeded, Patch, Target, lazy_module
from .... import TORCH
from ..seams import OFFLOAD
from . import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    if "requires_grad" not in Target("torch.utils.checkpoint:_recomputation_hook.__init__").words():
        raise NotNeeded("this torch saves frozen weights as it does trainable ones")
    seams.CHECK_RECOMPUTED.expect(starts_with=["self", "gid"], uses=["metadata_fn", "recomputed"])


def _counts_inputs_across_forwards() -> bool:
    """0.16.0 to 0.16.7 start a module's count only if `hasattr` does not find it."""
    for name in ("_register_deepspeed_module", "_register_hooks_recursively"):
        if (register := Target(f"{OFFLOAD}.{name}")).exists():
            hooks = register.own_code()[-1].__code__.co_consts
            return any("ds_grads_remaining" in getattr(hook, "co_consts", ()) for hook in hooks)
    return False


PATCH = Patch(
    id="zero-stage3-frozen-recompute",
    fault="with ZeRO-3, a frozen weight inside a non-reentrant checkpoint raises CheckpointError, as with LoRA",
    only_with=((TORCH, ">=2.1"),),
    configs=({"zero_stage": (3,)},),
    only_if="a checkpoint with use_reentrant=False holds a frozen weight; from 0.19.3, only if it recomputes past its "
    "last used result",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.CHECK_RECOMPUTED, _handlers.allow_released_weights),
        Handler(seams.BEFORE_FORWARD, _handlers.count_inputs_once, needed=_counts_inputs_across_forwards),
    ),
)
