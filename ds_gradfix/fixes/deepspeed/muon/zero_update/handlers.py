"""Keep DeepSpeed from making Muon's updates early, and make them just before the inner optimizer steps."""

from __future__ import annotations

import weakref
from typing import Any, Iterator

import torch

from .....registry import Field, Original, Target
from .....views.engine import Engine
from .....views.wrappers import as_bf16_optimizer, as_fp16_optimizer, as_stage3, as_zero12, wrapper_of
from .....views.zero import MUON_AT_STEP
from ...zero.seams import OPTIMIZER
from .._update import LastHook, is_muon
from . import PATCH, partitions


def _partitions_of(wrapper: Any) -> Iterator[tuple[int, partitions.Partition]]:
    if as_zero12(wrapper):
        return partitions.of_zero(wrapper)
    return partitions.of_stage3(wrapper) if as_stage3(wrapper) else partitions.of_bf16_optimizer(wrapper)


def _is_right_on_stock(wrapper: Any) -> bool:
    """From 0.19.8 some wrappers update once, at the step. ZeRO still clips the update, and mixes loss scales."""
    if as_bf16_optimizer(wrapper):
        return hasattr(wrapper, "_prepare_muon_updates")
    offloads = getattr(wrapper, "cpu_offload", False) or getattr(wrapper, "offload_optimizer", False)
    if not hasattr(wrapper, "_apply_muon_updates_cpu_offload") or wrapper.clip_grad:
        return False
    return offloads or (as_stage3(wrapper) is not None and not wrapper.dynamic_loss_scale)


class _Updates:
    def __init__(self, wrapper: Any) -> None:
        groups, found = wrapper.optimizer.param_groups, _partitions_of(wrapper)
        self.partitions = {each.master: each for number, each in found if groups[number]["use_muon"]}
        self._wrapper, self.hook = weakref.ref(wrapper), LastHook(wrapper.optimizer, self._make)
        self.is_first_step = True
        self.scale: float | None = None  # the loss scale at the step's start; autocast swaps ZeRO's during it
        setattr(wrapper, MUON_AT_STEP, True)

    def close(self) -> None:
        self.hook.remove()
        if (wrapper := self._wrapper()) is not None:
            delattr(wrapper, MUON_AT_STEP)

    @torch.no_grad()
    def _make(self, inner: Any) -> None:
        """A wrapper may step its partitions one at a time, so only those in the inner optimizer's groups are due."""
        wrapper = self._wrapper()
        for group in inner.param_groups:
            for master in (master for master in group["params"] if master in self.partitions):
                scale = self.scale or wrapper_of(wrapper).loss_scale()
                self.partitions[master].turn_into_update(group, inner.state[master], scale)
                if self.is_first_step and _is_clipped_on_stock(wrapper, master.grad):
                    PATCH.changed_results(on_every_rank=False)


def _is_clipped_on_stock(wrapper: Any, update: torch.Tensor) -> bool:
    return bool(wrapper.clip_grad) and float(update.norm()) > wrapper.clip_grad


def _is_wrong_on_stock(engine: Engine, updates: _Updates) -> bool:
    """Whether stock's update is wrong even without clipping, and while the loss scale stays the same."""
    wrapper: Any = engine.optimizer
    if hasattr(wrapper, "_apply_muon_updates_cpu_offload"):
        return False
    if as_bf16_optimizer(wrapper) or wrapper_of(wrapper).loss_scale() != 1 or getattr(wrapper, "cpu_offload", False):
        return True
    if as_stage3(wrapper):
        return engine.gradient_accumulation_steps() > 1
    if hasattr(wrapper, "_muon_staging_momentum"):  # 0.19.7 keeps the momentum of a partition's last matrix only
        return any(len(partition.whole_params or ()) > 1 for partition in updates.partitions.values())
    rounds = [each for partition in updates.partitions.values() for each in partition.rounds]
    is_split = any(len(matrix.spans) > 1 for each in rounds for matrix in each)
    sends_whole = "muon_copy_ranks" in Target(f"{OPTIMIZER}.average_tensor").words() or not wrapper.reduce_scatter
    return is_split and not sends_whole


_UPDATES = Field(PATCH.id, _Updates, _Updates.close)


def take_over(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    """Start only as the engine is built: in the middle of a step, the sums may be updates already."""
    original(engine, *args, **kwargs)
    wrapper = engine.optimizer
    is_partitioned = wrapper_of(wrapper).is_exact() and not as_fp16_optimizer(wrapper)
    if is_partitioned and is_muon(wrapper_of(wrapper).inner()) and not _is_right_on_stock(wrapper):
        _UPDATES.of(wrapper)


def step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    wrapper = engine.optimizer
    updates = _UPDATES.get(wrapper)
    if updates is None or not updates.partitions:
        return original(engine, *args, **kwargs)
    if updates.is_first_step and _is_wrong_on_stock(engine, updates):
        PATCH.changed_results(on_every_rank=False)
    updates.hook.stay_last()
    scale = updates.scale = wrapper_of(wrapper).loss_scale()
    try:
        result = original(engine, *args, **kwargs)
    finally:
        updates.scale = None
    if (factor := wrapper_of(wrapper).loss_scale() / scale) != 1:
        for master, partition in updates.partitions.items():
            partition.follow_scale(wrapper_of(wrapper).inner().state.get(master, {}), factor)
        if not updates.is_first_step:
            PATCH.changed_results()
    updates.is_first_step &= bool(getattr(wrapper, "overflow", False))
    return result


def keep_gradients(original: Original, zero: Any, tensor_list: Any, *args: Any, **kwargs: Any) -> Any:
    updates, number = _UPDATES.get(zero), kwargs["param_group_idx"]
    if updates is None:
        return original(zero, tensor_list, *args, **kwargs)
    sums = zero.all_grad_tensors.get(number)
    partition = updates.partitions.get(zero.single_partition_of_fp32_groups[number])
    if sums and partition is not None:
        partition.dtype = sums[0].dtype
    hidden = [param for param in tensor_list if getattr(param, "use_muon", False)]
    for param in hidden:
        param.use_muon = False
    try:
        return original(zero, tensor_list, *args, **kwargs)
    finally:
        for param in hidden:
            param.use_muon = True


def wait_for_step(original: Original, zero: Any, *args: Any, **kwargs: Any) -> None:
    if _UPDATES.get(zero) is None:
        original(zero, *args, **kwargs)


def allow_offload(original: Original, zero: Any, inner: Any, *args: Any, **kwargs: Any) -> None:
    """Some releases refuse offload with `reduce_scatter`, and advise to turn that off."""
    offload = kwargs.get("offload_optimizer_config")
    if is_muon(inner) and offload is not None and offload.device != "none":
        kwargs["reduce_scatter"] = False
    original(zero, inner, *args, **kwargs)
