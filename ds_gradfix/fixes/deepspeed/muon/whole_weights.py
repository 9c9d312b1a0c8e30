"""Orthogonalise Muon's gradients where no wrapper has partitioned the weights."""

from __future__ import annotations

from typing import Any

from ....registry import Field, Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ....views.wrappers import as_bf16_optimizer
from ..engine.seams import ENGINE, INIT, TAKE_STEP
from ._update import MOMENTUM, LastHook, is_muon, update_for

_STEP = Target("deepspeed.runtime.zero.muon.muon_optimizer:MuonWithAuxAdam.step")


def _probe() -> None:
    if "MUON_OPTIMIZER" not in Target(f"{ENGINE}._configure_basic_optimizer").words():
        raise NotNeeded("it has no Muon")
    if "muon_update" in _STEP.words():
        raise NotNeeded("the optimizer orthogonalises whole weights itself")
    _STEP.expect(uses=["use_muon", "reshape"])


def _orthogonalise(optimizer: Any) -> None:
    import torch

    PATCH.changed_results()
    for group in (group for group in optimizer.param_groups if group["use_muon"]):
        for param in (param for param in group["params"] if param.dim() > 1):
            state = optimizer.state[param]
            if MOMENTUM not in state:
                state[MOMENTUM] = torch.zeros_like(param)
            if param.grad is None:
                param.grad = torch.zeros_like(param)  # as the optimizer does for its Adam groups
            param.grad.copy_(update_for(param, group, param.grad, state[MOMENTUM]).reshape(param.shape))


def _hook_for(engine: Engine) -> LastHook | None:
    is_whole = not engine.zero_optimization() and as_bf16_optimizer(engine.optimizer) is None
    inner: Any = engine.basic_optimizer
    if not (is_whole and is_muon(inner) and any(group["use_muon"] for group in inner.param_groups)):
        return None
    return _HOOK_ON_OPTIMIZER.of(inner)


def _add_hook(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    _hook_for(engine)


def _keep_hook_last(original: Original, engine: Engine, *args: Any, **kwargs: Any) -> Any:
    _HOOK_ON_OPTIMIZER.of(engine.basic_optimizer).stay_last()
    return original(engine, *args, **kwargs)


PATCH = Patch(
    id="engine-muon-update",
    fault="without ZeRO, Muon is plain SGD",
    affected=">=0.17.6,<0.19.7",
    silent=True,
    changes_numbers="Muon now keeps a momentum and orthogonalises it; it was plain SGD",
    configs=({"optimizer": ("muon",), "zero_stage": (0,)},),
    probe=_probe,
    handlers=(
        Handler(INIT, _add_hook),
        Handler(TAKE_STEP, _keep_hook_last, concerns=lambda engine: _hook_for(engine) is not None),
    ),
)
# One for each optimizer, however many engines share it.
_HOOK_ON_OPTIMIZER = Field(PATCH.id, lambda optimizer: LastHook(optimizer, _orthogonalise), LastHook.remove)
