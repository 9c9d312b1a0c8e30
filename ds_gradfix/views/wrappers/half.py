"""The wrappers for fp16 without ZeRO and, from 0.17.6, for bf16 too. They leave the gradients in `.grad`."""

from __future__ import annotations

import itertools

from ..layout import Holding, laid_end_to_end, whole
from .plain import Wrapper


class FusedWrapper(Wrapper):
    class_name, groups = "FP16_Optimizer", "fp16_groups"
    is_flat = True

    def masters(self) -> list[Holding]:
        return list(map(laid_end_to_end, self._optimizer.fp32_groups_flat, self._optimizer.fp16_groups))


class UnfusedWrapper(Wrapper):
    class_name, groups = "FP16_UnfusedOptimizer", "fp16_groups"

    def masters(self) -> list[Holding]:
        return list(map(whole, self.parameters(), itertools.chain(*self._optimizer.fp32_groups)))
