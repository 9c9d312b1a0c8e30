"""Turn one partition's gradient into Muon's update.

The momentum keeps the layout, dtype and unit that DeepSpeed gives it in each kind of job, because checkpoints hold it.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Iterator

import torch
import torch.distributed as dist

from .....views.parameter import gradient_of
from .._update import MOMENTUM, update_for
from .matrices import Round, collect, hand_back, rounds_end_to_end, rounds_sliced


@dataclass
class Partition:
    master: torch.Tensor
    ranks: Any  # the process group that shares the matrices
    rounds: list[Round]
    dtype: torch.dtype  # in which the momentum is advanced
    is_scaled: bool = False  # the momentum is in units of the loss scale
    # The parameters whose whole momenta this rank holds, end to end. None if the momentum is laid out like the master.
    whole_params: list[Any] | None = None

    def turn_into_update(self, group: dict[str, Any], state: dict[str, Any], loss_scale: float) -> None:
        gradient, momentum = gradient_of(self.master), self._momentum_in(state)
        own = self._whole_momenta(momentum)
        for matrices in self.rounds:
            wholes = collect(matrices, gradient, self.ranks)
            if own is None:
                momenta = {i: each.to(self.dtype) for i, each in collect(matrices, momentum, self.ranks).items()}
            else:
                momenta = {i: own[id(matrices[i].param)].view(matrices[i].shape) for i in wholes}
            for index, whole in wholes.items():
                given = (whole.mul_(loss_scale) if self.is_scaled else whole).to(self.dtype)
                wholes[index] = update_for(matrices[index].param, group, given, momenta[index]).contiguous()
            hand_back(matrices, wholes, gradient, self.ranks)
            if own is None:
                hand_back(matrices, momenta, momentum, self.ranks)

    def follow_scale(self, state: dict[str, Any], factor: float) -> None:
        if self.is_scaled and MOMENTUM in state:
            largest = torch.finfo(self.dtype).max
            state[MOMENTUM].mul_(factor).clamp_(-largest, largest)

    def _momentum_in(self, state: dict[str, Any]) -> torch.Tensor:
        if self.whole_params is None:
            if MOMENTUM not in state:
                state[MOMENTUM] = torch.zeros_like(self.master)
        elif MOMENTUM in state:
            state[MOMENTUM] = state[MOMENTUM].to(self.dtype)  # a load gives it the master's dtype
        elif self.whole_params:
            state[MOMENTUM] = self.master.new_zeros(sum(p.numel() for p in self.whole_params), dtype=self.dtype)
        return state.get(MOMENTUM, self.master.new_empty(0))

    def _whole_momenta(self, momentum: torch.Tensor) -> dict[int, torch.Tensor] | None:
        if self.whole_params is None:
            return None
        return dict(zip(map(id, self.whole_params), momentum.split([param.numel() for param in self.whole_params])))


def of_zero(zero: Any) -> Iterator[tuple[int, Partition]]:
    """Each partition with the number of its parameter group."""
    offsets = getattr(zero, "round_robin_bit16_offsets", itertools.repeat(None))  # on releases that align them
    groups = zip(zero.single_partition_of_fp32_groups, zero.round_robin_bit16_groups, zero.real_dp_process_group)
    for number, ((master, params, ranks), starts) in enumerate(zip(groups, offsets)):
        rounds = rounds_end_to_end(params, master.numel(), dist.get_rank(ranks), starts)
        if zero.cpu_offload:
            yield number, Partition(master, ranks, rounds, master.dtype)
        else:
            dtype = zero.gradient_accumulation_dtype
            yield number, Partition(master, ranks, rounds, dtype, True, zero.params_in_partition[number])


def of_stage3(zero: Any) -> Iterator[tuple[int, Partition]]:
    is_scaled = not (zero.offload_optimizer and hasattr(zero, "_apply_muon_updates_cpu_offload"))
    dtype = zero.communication_data_type if is_scaled else zero.gradient_accumulation_dtype
    for number, (master, params) in enumerate(zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups)):
        ranks = params[0].ds_process_group
        rounds = rounds_sliced(params, dist.get_world_size(ranks))
        yield zero.sub_group_to_group_id[number], Partition(master, ranks, rounds, dtype, is_scaled)


def of_bf16_optimizer(wrapper: Any) -> Iterator[tuple[int, Partition]]:
    groups = zip(wrapper.fp32_groups_flat_partition, wrapper.bf16_groups, wrapper.real_dp_process_group)
    for number, (master, params, ranks) in enumerate(groups):
        rounds = rounds_end_to_end(params, master.numel(), dist.get_rank(ranks), None)
        yield number, Partition(master, ranks, rounds, master.dtype)
