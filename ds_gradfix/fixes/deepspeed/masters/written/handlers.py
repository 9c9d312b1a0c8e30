"""When the weights are looked at, and how a written one reaches its master copy."""

from __future__ import annotations

from typing import Any

import torch

from .....errors import GradfixError
from .....log import is_first_to_say, say
from .....registry import Field, Original
from .....views.engine import Engine
from .....views.layout import UnknownLayout
from .....views.layout.deepspeed_masters import Optimizers
from .....views.parameter import Param
from .....views.wrappers import as_bf16_optimizer
from ...checkpoint.seams import LOAD
from ...zero.names import names_in
from . import PATCH
from .parts import Part, adopt, adopted_meanwhile, written_among
from .watches import PartitionWatch, Watch, WholeWatch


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
_LOADED_APART = Field(PATCH.id, lambda engine: True)  # a checkpoint's weights were not its master copy's


def _rejoin_flat_buffers(wrapper: Any) -> None:
    """`BF16_Optimizer` updates only its flat buffers, and `param.data = ...` detaches a weight from them."""
    for group, flat in zip(wrapper.bf16_groups, wrapper.bf16_groups_flat):
        values = [param.data for param in group]
        wrapper._update_storage_to_flattened_tensor(tensor_list=group, flat_tensor=flat)
        for param, value in zip(group, values):
            param.data.copy_(value)


def _adopt(written: list[Part]) -> None:
    for part in written:
        adopt(part)
    if written:
        PATCH.changed_results(on_every_rank=False)


def _names(engine: Engine, parts: list[Part]) -> str:
    return names_in(engine.module, (part.param for part in parts))


def _apart_from_masters(watch: Watch) -> list[Part]:
    """Allows for rounding to bf16, since the weights may have been saved in another dtype."""
    return written_among(watch.suspects(), torch.bfloat16)


def _refuse_if_still_apart(engine: Engine, watch: Watch) -> None:
    if apart := _apart_from_masters(watch):
        PATCH.acted()
        raise GradfixError(
            f"the checkpoint holds other values for {_names(engine, apart)} than the optimizer's fp32 copy in it: they "
            "were written or swapped in before the save, and nothing shows which to train on. To go on from the "
            "weights, call engine.optimizer.refresh_fp32_params() after load_checkpoint. To go on from the fp32 copy, "
            f'as DeepSpeed does, list "{PATCH.id}" under disable.'
        )
    _LOADED_APART.drop(engine)


def start_watch(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    _WATCH.of(engine)


def step(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    watch = _WATCH.of(engine)
    if watch is None:
        return original(engine, *args, **kwargs)
    if _LOADED_APART.get(engine):
        _refuse_if_still_apart(engine, watch)
    if as_bf16_optimizer(engine.optimizer) is not None and watch.has_moved():
        _rejoin_flat_buffers(engine.optimizer)
    _adopt(watch.written_before_step())
    result = original(engine, *args, **kwargs)
    watch.note_step()
    return result


def save(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """Scripts swap in averaged weights for a save, so only a step shows that written ones are to be trained."""
    watch = _WATCH.of(engine)
    written = [] if watch is None else written_among(watch.suspects())
    if written and engine.global_steps == 0:  # the checkpoint's master copy has no training to lose yet
        PATCH.acted()
        with adopted_meanwhile(written):
            return original(engine, *args, **kwargs)
    if written and is_first_to_say(f"{PATCH.id}/save"):
        say(
            "save_checkpoint stores the optimizer's fp32 copy without what the script has written to "
            f"{_names(engine, written)} since the last step. To resume from the written weights, call "
            "engine.optimizer.refresh_fp32_params() before the save."
        )
    return original(engine, *args, **kwargs)


def load(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    watch = _WATCH.of(engine)
    path, client_state = original(engine, *args, **kwargs)
    if watch is None or path is None:
        return path, client_state
    watch.note_step()
    _LOADED_APART.drop(engine)
    options = LOAD.by_name((engine, *args), kwargs)
    if not (
        options.get("load_optimizer_states", True) or options.get("load_module_only") or engine.zero_optimization()
    ):
        _adopt(written_among(watch.suspects()))  # no master copy was loaded
    elif _apart_from_masters(watch):
        _LOADED_APART.of(engine)
    return path, client_state


def set_master(original: Original, param: Param, *args: Any, **kwargs: Any) -> Any:
    """A script that sets the master copy itself means that value, so the weight must not overwrite it."""
    Watch.overrule(param)
    return original(param, *args, **kwargs)
