"""Make MiCS divide each gradient among the ranks that hold its shards, and not among all its replicas' ranks."""

from __future__ import annotations

from typing import Any

from ....registry import Edits, NotNeeded, Patch, Target

_MICS = "deepspeed.runtime.zero.mics:MiCS_Optimizer"
_METHOD = "_get_param_partition_group"


def _probe() -> None:
    if not Target(f"{_MICS}.partition_grads").exists():
        raise NotNeeded("this DeepSpeed has no MiCS")
    Target(f"{_MICS}.__init__").expect(uses=["param_shard_group"])
    Target(f"{_MICS}.{_METHOD}").expect(takes=["param"], uses=["ds_process_group"], lacks=["param_shard_group"])


def _install(edits: Edits) -> None:
    """Override the method on MiCS alone, since plain ZeRO-3 calls it several times for each gradient."""
    from deepspeed.runtime.zero.mics import MiCS_Optimizer

    def partition_group(optimizer: Any, param: Any) -> Any:
        groups = getattr(param, "comm", None)  # if it is missing, MiCS raises its own error
        if groups is None or (groups.param_repli_size or 1) == 1:
            return getattr(super(MiCS_Optimizer, optimizer), _METHOD)(param)
        PATCH.acted()
        return groups.param_shard_group

    edits.set(MiCS_Optimizer, _METHOD, partition_group)


PATCH = Patch(
    id="zero-stage3-mics-replicas",
    fault="MiCS with several replicas divides gradients among all ranks, and hangs in the first step",
    affected=">=0.19.3,<0.19.7",
    configs=({"zero_stage": (3,), "mics": (True,)},),
    only_if="the job has more ranks than mics_shard_size",
    protocol=1,
    probe=_probe,
    install=_install,
)
