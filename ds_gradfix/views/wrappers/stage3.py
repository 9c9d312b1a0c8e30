"""The wrapper of ZeRO stage 3."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, AbstractSet, Any, Iterable

from ..layout import Holding, Piece, full_numel
from ..parameter import Param
from ..stage3 import Stage3, add_zeros_to_partitions, ids_in_buckets, partitions_of, unreduced_in_leaves
from ..zero import buckets_of
from .plain import Wrapper

if TYPE_CHECKING:
    from torch import Tensor


def partition_of(param: Any, offset: int = 0) -> Piece:
    """This rank's part of a ZeRO-3 parameter, without its padding."""
    from torch.distributed import get_rank

    size = param.ds_tensor.ds_numel
    start = size * get_rank(param.ds_process_group)
    return Piece(id(param), start, offset, max(0, min(size, full_numel(param) - start)))


def _holding(master: Tensor, group: list[Any]) -> Holding:
    offsets = itertools.accumulate([0, *(param.ds_tensor.ds_numel for param in group)])
    return Holding(master, tuple(map(partition_of, group, offsets)))


class Stage3Wrapper(Wrapper):
    class_name, groups, carries_on = "DeepSpeedZeroOptimizer_Stage3", "fp16_groups", False
    is_flat = True
    _optimizer: Stage3

    def masters(self) -> list[Holding]:
        return list(map(_holding, self._optimizer.fp32_partitioned_groups_flat, self._optimizer.fp16_groups))

    def muon_method(self) -> str:
        return self._if_present("_apply_muon_to_accumulated_grads")

    def sums_for_muon(self) -> list[Holding] | None:
        if self._optimizer.offload_optimizer:
            return None
        return [
            Holding(partitions_of(self._optimizer)[each.ds_id], (partition_of(each),)) for each in self.parameters()
        ]

    def shards_gradients(self) -> bool:
        return True

    def holds_sums(self) -> bool:
        # Newer releases count a pass only when the next forward call comes.
        return bool(self._optimizer.micro_step_id or getattr(self._optimizer, "_epilogue_ran_this_backward", False))

    def sums(self, params: AbstractSet[Param]) -> Iterable[Tensor]:
        return (partitions_of(self._optimizer)[param.ds_id] for param in params)

    def discard(self, params: AbstractSet[Param], is_final: bool = False) -> None:
        super().discard(params, is_final)
        self._refresh_host(params)

    def divide(self, divisor: float) -> None:
        super().divide(divisor)
        self._refresh_host(self.parameters())

    def is_halfway(self, has_failed: bool) -> bool:
        return bool(ids_in_buckets(self._optimizer) or unreduced_in_leaves(self._optimizer))

    def finish_pass(self) -> None:
        self._optimizer.independent_gradient_partition_epilogue()

    def empty_buckets(self) -> None:
        for bucket in buckets_of(self._optimizer):
            bucket.params.clear()
            bucket.elements = 0
        vars(self._optimizer).get("params_in_ipg_bucket", []).clear()

    def _refresh_host(self, params: Iterable[Param]) -> None:
        from deepspeed.accelerator import get_accelerator

        if self._optimizer.offload_optimizer:
            get_accelerator().synchronize()
            add_zeros_to_partitions(self._optimizer, list(params))
