"""The torch optimizers that step a DeepSpeed engine's master copies."""

from __future__ import annotations

import torch

from ..engine import Engine
from ..wrappers import wrapper_of
from ..zero import MUON_AT_STEP
from . import UnknownLayout


class Optimizers:
    """Raises `UnknownLayout` unless the engine has a torch optimizer, alone or inside one of DeepSpeed's wrappers."""

    def __init__(self, engine: Engine) -> None:
        wrapper = wrapper_of(engine.optimizer)
        self.is_wrapped, self.parameters, self.masters = wrapper.is_exact(), wrapper.parameters, wrapper.masters
        self.sums_for_muon = wrapper.sums_for_muon
        inner = wrapper.inner() if self.is_wrapped else engine.optimizer
        if inner is None or type(inner).__name__ == "DummyOptim":
            raise UnknownLayout("the engine has no optimizer")
        if not isinstance(inner, torch.optim.Optimizer) or inner is not getattr(engine, "basic_optimizer", inner):
            raise UnknownLayout(f"the optimizer is a {type(inner).__name__}, whose layout is not known")
        backup = getattr(engine.optimizer, "backup_optimizer", None)  # steps what ZeRO-3 does not offload
        self.inner: list[torch.optim.Optimizer] = [inner] if backup is None else [inner, backup]
        # With zero-muon-update, or without a wrapper, the inner optimizer's step begins with Muon's plain gradients.
        self._wrapper_makes_update = "muon" in type(inner).__name__.lower() and MUON_AT_STEP not in vars(
            engine.optimizer
        )
        self.muon_method = wrapper.muon_method() if self._wrapper_makes_update else ""

    def hides_muons_gradients(self, engine: Engine) -> bool:
        is_zero = self._wrapper_makes_update and bool(engine.zero_optimization_stage())
        return is_zero and not (self.muon_method and not engine.gradient_clipping())
