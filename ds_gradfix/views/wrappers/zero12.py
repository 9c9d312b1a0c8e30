"""The wrapper of ZeRO stages 1 and 2."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, AbstractSet, Any, Iterable

from ..layout import Holding, laid_end_to_end
from ..parameter import Param
from ..zero import Zero, at_boundary, buckets_of, host_gradient, host_sum, reduces_in_hooks
from .plain import Wrapper, chosen_from

if TYPE_CHECKING:
    from torch import Tensor


class Zero12Wrapper(Wrapper):
    class_name, groups = "DeepSpeedZeroOptimizer", "bit16_groups"
    is_flat = True
    _optimizer: Zero

    def masters(self) -> list[Holding]:
        from torch.distributed import get_rank

        optimizer = self._optimizer
        ranks = map(get_rank, optimizer.real_dp_process_group)
        offsets = getattr(optimizer, "round_robin_bit16_offsets", itertools.repeat(None))  # where they are aligned
        masters = optimizer.single_partition_of_fp32_groups
        return list(map(laid_end_to_end, masters, optimizer.round_robin_bit16_groups, ranks, offsets))

    def muon_method(self) -> str:
        return self._if_present("_apply_muon_updates_cpu_offload") if self._optimizer.cpu_offload else ""

    def shards_gradients(self) -> bool:
        return self._optimizer.partition_gradients

    def holds_sums(self) -> bool:
        optimizer = self._optimizer
        if optimizer.cpu_offload and (optimizer.partition_gradients or optimizer.norm_for_param_grads):
            return True
        if optimizer.cpu_offload and at_boundary(optimizer) and all(param.grad is None for param in self.parameters()):
            return True  # none fell in this rank's partition, and it must answer as its peers do
        if any(any(table.values()) for table in self._tables()):
            return True
        return any(getattr(param, "grad_accum", None) is not None for param in self.parameters())

    def sums(self, params: AbstractSet[Param]) -> Iterable[Tensor]:
        from deepspeed.accelerator import get_accelerator

        optimizer = self._optimizer
        for table in self._tables():
            yield from chosen_from(optimizer.params_in_partition, table, params)
        if optimizer.cpu_offload:
            get_accelerator().synchronize()  # copies to the host may be on their way
        for param in self._offloaded(params):
            yield host_gradient(optimizer, param)
            if (total := host_sum(optimizer, param)) is not None:
                yield total

    def discard(self, params: AbstractSet[Param], is_final: bool = False) -> None:
        super().discard(params, is_final)
        optimizer = self._optimizer
        for param in params:
            param.grad_accum = None
        for param in self._offloaded(params):
            if (norm := optimizer.norm_for_param_grads.get(optimizer.get_param_id(param))) is not None:
                norm.zero_()
        if not is_final and self.covers_all(params):
            for table in self._tables():
                table.update(dict.fromkeys(table))
            if optimizer.cpu_offload:
                optimizer.reset_cpu_buffers()  # which also forgets an overflow

    def is_halfway(self, has_failed: bool) -> bool:
        # `grad_accum` is there between micro-batches too, so it says nothing about a pass that has not failed.
        counts = reduces_in_hooks(self._optimizer) or (has_failed and self._optimizer.use_grad_accum_attribute)
        held = map(self._optimizer.get_param_gradient_attribute, self.parameters())
        return counts and any(gradient is not None for gradient in held)

    def moved_by_unfinished_pass(self, params: Iterable[Param]) -> list[Param]:
        has_moved_any = any(self._optimizer.params_already_reduced) or self._optimizer.use_grad_accum_attribute
        return super().moved_by_unfinished_pass(params) if has_moved_any else self.in_sums(params)

    def empty_buckets(self) -> None:
        optimizer = self._optimizer
        for bucket in buckets_of(optimizer):
            bucket.clear()
        if buckets_of(optimizer):
            optimizer.extra_large_param_to_reduce.clear()
        else:  # before 0.17.2 there is one bucket, in attributes of the optimizer
            optimizer.params_in_ipg_bucket, optimizer.grads_in_ipg_bucket, optimizer.elements_in_ipg_bucket = [], [], 0
            optimizer.extra_large_param_to_reduce, optimizer.ipg_bucket_has_moe_params = None, False
        optimizer.params_already_reduced[:] = [False] * len(optimizer.params_already_reduced)
        optimizer._clear_previous_reduced_grads()
        optimizer._release_ipg_buffers()

    def _tables(self) -> tuple[dict[int, Any], ...]:
        return self._optimizer.averaged_gradients, getattr(self._optimizer, "all_grad_tensors", {})

    def _offloaded(self, params: AbstractSet[Param]) -> list[Param]:
        groups = self._optimizer.params_in_partition if self._optimizer.cpu_offload else ()
        return [param for group in groups for param in group if param in params]
