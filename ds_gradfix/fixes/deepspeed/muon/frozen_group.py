"""Leave out the half of a Muon optimizer that has nothing to train."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.engine import Engine
from ..engine.seams import ENGINE
from ..masters.seams import CHOOSE_WRAPPER
from ._update import is_muon


def _probe() -> None:
    words = Target(f"{ENGINE}._configure_basic_optimizer").words()
    if "MUON_OPTIMIZER" not in words:
        raise NotNeeded("it has no Muon")
    if words & {"requires_grad", "_muon_param_groups"}:
        raise NotNeeded("Muon's groups hold trainable parameters only")
    CHOOSE_WRAPPER.expect(starts_with=["self", "basic_optimizer"])


def _drop_frozen_groups(original: Original, engine: Engine, optimizer: Any) -> Any:
    wrapper = original(engine, optimizer)
    flattens = engine.zero_optimization() or wrapper == "bf16"
    # A pipeline's stages must keep the same groups.
    if is_muon(optimizer) and flattens and not engine.pipeline_parallelism:
        trained = [group for group in optimizer.param_groups if any(p.requires_grad for p in group["params"])]
        if 0 < len(trained) < len(optimizer.param_groups):
            PATCH.acted()
            optimizer.param_groups[:] = trained
    return wrapper


PATCH = Patch(
    id="engine-muon-frozen-group",
    fault="Muon under ZeRO crashes if all matrices, or all other parameters, are frozen",
    affected=">=0.17.6,<0.18.7",
    configs=({"optimizer": ("muon",), "zero_stage": (1, 2)},),
    only_if="only matrices are trained, as with LoRA, or none",
    probe=_probe,
    handlers=(Handler(CHOOSE_WRAPPER, _drop_frozen_groups),),
)
