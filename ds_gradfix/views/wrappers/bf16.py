"""The wrapper that sums bf16 gradients in fp32."""

from __future__ import annotations

from typing import TYPE_CHECKING, AbstractSet, Iterable

from ..layout import Holding, laid_end_to_end
from ..optimizers import Bf16Optimizer
from ..parameter import Param
from .plain import Wrapper, chosen_from

if TYPE_CHECKING:
    from torch import Tensor


class Bf16Wrapper(Wrapper):
    class_name, groups, wipes_grad = "BF16_Optimizer", "bf16_groups", True
    is_flat = True
    _optimizer: Bf16Optimizer

    def masters(self) -> list[Holding]:
        from torch.distributed import get_rank

        optimizer = self._optimizer
        ranks = map(get_rank, optimizer.real_dp_process_group)
        return list(map(laid_end_to_end, optimizer.fp32_groups_flat_partition, optimizer.bf16_groups, ranks))

    def muon_method(self) -> str:
        return self._if_present("_prepare_muon_updates")

    def loss_scale(self) -> float:
        return 1.0

    def sums_at_once(self) -> bool:
        return bool(getattr(self._optimizer, "immediate_grad_update", False))

    def holds_sums(self) -> bool:
        return any(map(any, self._optimizer.fp32_groups_has_gradients))

    def in_sums(self, params: Iterable[Param]) -> list[Param]:
        pairs = zip(self._optimizer.bf16_groups, self._optimizer.fp32_groups_has_gradients)
        summed = {param for group, flags in pairs for param, is_summed in zip(group, flags) if is_summed}
        return [param for param in params if param in summed]

    def sums(self, params: AbstractSet[Param]) -> Iterable[Tensor]:
        return chosen_from(self._optimizer.bf16_groups, dict(enumerate(self._optimizer.fp32_groups_gradients)), params)

    def finish_pass(self) -> None:
        self._optimizer.update_hp_grads(clear_lp_grads=True)
