"""The experts of `deepspeed.moe`, beyond the shipped fixtures."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from update_support import assert_all_keep_their_bits, assert_all_right, checked, each_of

from ds_gradfix.verify.fixtures.deepspeed.autocast import AUTOCAST, CAST_FP16
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, HALF_TOLERANCE, start_engine, zero
from ds_gradfix.verify.fixtures.deepspeed.experts import CLIPPED, Mixture, spread_over_ranks, train_experts
from ds_gradfix.verify.fixtures.deepspeed.half_precision import FP16_ON_CPU, FP32_SUMS, STATIC_SCALE, fused_sgd


def test_two_copies_of_each_expert():
    configs = [{}, zero(1, contiguous_gradients=False), zero(2), zero(2, offload=True)]
    assert_all_right(each_of(train_experts, [{**each, **CLIPPED} for each in configs]), ranks=4, tolerance=1e-3)


def test_clipping_in_half_precision():
    runs = each_of(train_experts, [{**each, **CLIPPED} for each in (BF16, FP32_SUMS)])
    runs += each_of(train_experts, [{**each, **CLIPPED} for each in (BF16, STATIC_SCALE)], optimizer=fused_sgd)
    runs.append(partial(train_experts, config={**STATIC_SCALE, **CLIPPED}, ep_size=1))
    assert_all_right(runs, tolerance=HALF_TOLERANCE, runs_on_cpu=FP16_ON_CPU)


@pytest.mark.parametrize(("stages", "slices"), [(2, 1), (1, 2)])
def test_the_norm_over_stages_and_slices(stages, slices):
    """Each rank has an expert of its own, and its slice's copy of its stage's dense weight."""

    def run(device):
        from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
        from deepspeed.runtime.utils import clip_grad_norm_
        from deepspeed.utils import groups

        grid = groups.mpu = PipelineParallelGrid(PipeModelDataParallelTopology(stages, slices, 2))
        size = 4 // stages
        groups._EXPERT_PARALLEL_GROUP["all"] = [
            dist.new_group(list(range(first, first + size))) for first in range(0, 4, size)
        ][grid.get_stage_id()]
        dense, expert = torch.zeros(2, 1, device=device)
        dense.grad, expert.grad = dense + 3, expert + dist.get_rank()
        expert.allreduce, expert.group_name = False, "all"
        wanted = torch.tensor(math.sqrt(9 * stages + 1 + 4 + 9))
        norm = clip_grad_norm_([dense, expert], 1.0, mpu=grid).reshape(())
        return [("norm", norm, wanted), ("expert", expert.grad[0], dist.get_rank() / wanted)]

    assert_all_right([run], ranks=4)


def test_one_experts_overflow_skips_the_step_everywhere():
    def run(device):
        net, _ = spread_over_ranks(Mixture().to(device), 2)
        engine = start_engine(net, CAST_FP16)
        before = nn.utils.parameters_to_vector(net.parameters()).detach()
        engine.backward(engine(*torch.ones(2, 8, 4, device=device)) / 1024)
        if dist.get_rank() == 1:
            net.layer.deepspeed_moe.experts.deepspeed_experts[0].bias.grad += math.inf
        engine.step()
        assert engine.torch_autocast_z0_gradscaler.get_scale() == 2**15
        return [("weights", nn.utils.parameters_to_vector(net.parameters()), before)]

    assert_all_right([run], tolerance=0, runs_on=AUTOCAST)


def test_right_jobs_keep_every_bit():
    runs = [partial(train_experts, config={"gradient_clipping": 100.0})]
    assert_all_keep_their_bits([*runs, partial(train_experts, config=CLIPPED, ep_size=1)])


def test_the_check_passes_mended_jobs():
    configs = [CLIPPED, {**STATIC_SCALE, **CLIPPED}, zero(1, contiguous_gradients=False)]
    assert_all_right(list(map(checked, each_of(train_experts, configs))), tolerance=0.02, runs_on_cpu=FP16_ON_CPU)
