"""When the weights are looked at, and how a written one reaches its master copy."""

from __future__ import annotations

from typing import Any

import torch

from .....registry import Field, Original
from .....views.engine import Engine
from .....views.layout import UnknownLayout
from .....views.layout.deepspeed_masters import Optimizers
from .....views.optimizers import as_bf16_optimizer
from ...checkpoint.seams import LOAD
from . import PATCH
from .watches import Part, PartitionWatch, Watch, WholeWatch

_CHUNK = 2**24  # elements compared at a time, which bounds the memory that a comparison takes


def _watch_for(engine: Any) -> Watch | None:
    wrapper = engine.optimizer
    is_on_disk = getattr(wrapper, "swap_optimizer", False) or getattr(wrapper, "params_in_nvme_and_cpu", False)
    # Quantisation-aware training rounds the model's weights on purpose, and relies on an untouched copy.
    if is_on_disk or vars(engine).get("quantizer"):
        return None
    try:
        optimizers = Optimizers(engine)
    except UnknownLayout:
        return None
    if not optimizers.is_wrapped:
        return None
    return PartitionWatch(optimizers) if engine.zero_optimization_stage() == 3 else WholeWatch(optimizers, wrapper)


_WATCH = Field(PATCH.id, _watch_for)


def _adopt(part: Part, written: torch.Tensor) -> torch.Tensor:
    """Where the weight is still the rounded master, the master keeps its further bits. Returns whether any differed."""
    master = part.master.detach()
    if master.is_contiguous():
        master = master.view(-1).narrow(0, part.piece.offset, part.piece.length)
    else:  # the copy of one whole weight, such as a convolution's in channels_last
        written = written.view(master.shape)
    differs = []
    for kept, new in zip(master.split(_CHUNK), written.split(_CHUNK)):
        new = new.to(kept.device)
        is_stale = kept.to(new.dtype) != new
        kept.copy_(torch.where(is_stale, new.to(kept.dtype), kept))
        differs.append(is_stale.any())
    return torch.stack(differs).any()


def _rejoin_flat_buffers(wrapper: Any) -> None:
    """`BF16_Optimizer` writes each update to these buffers alone, which `param.data = ...` has left."""
    for group, flat in zip(wrapper.bf16_groups, wrapper.bf16_groups_flat):
        values = [param.data for param in group]
        wrapper._update_storage_to_flattened_tensor(tensor_list=group, flat_tensor=flat)
        for param, value in zip(group, values):
            param.data.copy_(value)


def _adopt_writes(engine: Engine, watch: Watch) -> None:
    if as_bf16_optimizer(engine.optimizer) is not None and watch.has_moved():
        _rejoin_flat_buffers(engine.optimizer)
    differs = [_adopt(part, values) for part, values in watch.writes() if part.piece.parameter not in watch.overruled]
    if any(differs):
        PATCH.changed_results(on_every_rank=False)


def start_watch(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    _WATCH.of(engine)


def step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    watch = _WATCH.of(engine)
    if watch is None:
        return original(engine, *args, **kwargs)
    _adopt_writes(engine, watch)
    result = original(engine, *args, **kwargs)
    watch.note_step()
    return result


def save(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """A load trusts the saved master copy, and ZeRO-3 saves nothing else."""
    if (watch := _WATCH.of(engine)) is not None:
        _adopt_writes(engine, watch)
    return original(engine, *args, **kwargs)


def load(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """A master copy that was loaded too is the better one: the weights may have been saved in another dtype."""
    watch = _WATCH.of(engine)
    path, client_state = original(engine, *args, **kwargs)
    if watch is not None and path is not None:
        options = LOAD.by_name((engine, *args), kwargs)
        loads_masters = options.get("load_optimizer_states", True) or options.get("load_module_only")
        if not (loads_masters or engine.zero_optimization()):
            watch.overruled.clear()
            _adopt_writes(engine, watch)
        watch.start_over()
    return path, client_state


def set_master(original: Original, param: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The script knows of the master copy, and what it puts there stands."""
    Watch.overrule(param)
    return original(param, *args, **kwargs)
