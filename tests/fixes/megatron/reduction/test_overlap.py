"""Megatron-Core's DDP with `overlap_grad_reduce`, beyond the shipped fixtures."""

import copy
import gc
import os
import random
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import assert_proves, assert_right, require
from torch.utils.checkpoint import checkpoint

import ds_gradfix
from ds_gradfix.fixes import MEGATRON
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.megatron import jobs
from ds_gradfix.verify.fixtures.megatron.overlap import BUCKET_FOR_EACH_LAYER, loss_along, make_layers, routed
from ds_gradfix.verify.fixtures.megatron.stages import pipeline, plain
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import on_ranks

ALL = [0, 1, 2]


@pytest.fixture(autouse=True)
def megatron():
    require(MEGATRON)


def random_routes(device):
    def route(seed, step, rank):
        generator = random.Random(f"{seed} {step} {rank}")
        return generator.choices(ALL, k=generator.randint(1, 4))

    return [row for seed in range(6) for row in routed(device, partial(route, seed))]


def overlapped(config, stages, no_sync=True, aligned=False):
    """What Megatron-LM's training loop sets up."""
    from megatron.core.distributed import finalize_model_grads

    def as_config_wants(functions):
        return functions if len(functions) > 1 else functions[0]

    models = [jobs.data_parallel(config, stage, **BUCKET_FOR_EACH_LAYER) for stage in stages]
    config.finalize_model_grads_func = finalize_model_grads
    config.no_sync_func = as_config_wants([model.no_sync for model in models]) if no_sync else None
    config.grad_sync_func = as_config_wants([model.start_grad_sync for model in models]) if aligned else None
    return models


def skips_a_layer(layers, x, where):
    """One replica leaves out a layer of the later chunks, whose buckets are due first."""
    skips = where.step and where.replica == where.step % 2 and where.stage >= 2 - where.step % 2
    return plain(layers[:2] if skips else layers, x, where)


def more_often_each_step(layers, x, where):
    return plain(layers if where.micro_batch <= where.step else layers[:2], x, where)


def two_models_in_one_backward(device):
    config, rank = jobs.start(device), dist.get_rank()
    torch.manual_seed(0)
    nets, data = [make_layers(device) for _ in range(2)], torch.randn(2, jobs.BATCH, jobs.WIDTH)
    references = copy.deepcopy(nets)
    models = [jobs.data_parallel(config, net, **BUCKET_FOR_EACH_LAYER) for net in nets]

    def loss(pair, step, rank):
        return sum(loss_along(net, [0] if step and i == rank else ALL, data[rank]) for i, net in enumerate(pair))

    for step in range(3):
        for model in models:
            model.zero_grad_buffer()
        loss(nets, step, rank).backward()
        for model in models:
            model.finish_grad_sync()
        weights = [weight for net in references for weight in net.parameters()]
        wanted = torch.autograd.grad((loss(references, step, 0) + loss(references, step, 1)) / 2, weights)
        got = [jobs.gradient(weight) for net in nets for weight in net.parameters()]
        yield from ((f"step {step}", *pair) for pair in zip(got, wanted))


STEPS = partial(pipeline, steps=3, wrap=overlapped)
ALIGNED = partial(overlapped, aligned=True)
JOBS = {
    "random_routes": (3, random_routes),
    "two_models": (2, two_models_in_one_backward),
    "without_no_sync": (
        2,
        partial(STEPS, compute=more_often_each_step, stages=1, wrap=partial(overlapped, no_sync=False)),
    ),
    "pipeline": (4, partial(STEPS, compute=skips_a_layer, frozen=1)),
    "pipeline_aligned": (4, partial(STEPS, compute=skips_a_layer, wrap=ALIGNED)),
    "interleaved": (4, partial(STEPS, compute=skips_a_layer, chunks=2)),
    "interleaved_aligned": (4, partial(STEPS, compute=skips_a_layer, chunks=3, wrap=ALIGNED)),
}


@pytest.mark.parametrize("name", JOBS)
def test_gradients_match_one_process(name):
    ranks, job = JOBS[name]
    assert_right(MEGATRON, Fixture(name, "", job, ranks))


def test_no_bit_changes_in_an_interleaved_job():
    assert_proves(MEGATRON, Fixture("interleaved", "", partial(STEPS, chunks=2, batch_p2p_comm=False), ranks=4))


def test_with_the_distributed_optimizer():
    def work(device):
        rows = routed(
            device, lambda step, rank: [0, 2, 1][: 2 + step % 2] if rank else ALL, use_distributed_optimizer=True
        )
        # Each bucket is padded to twice its size, so rank 0's shard holds all of the real sum.
        return compare(rows).error

    assert on_ranks(MEGATRON, work, 2)[0] < 1e-4


def new_model(device):
    return jobs.data_parallel(jobs.start(device), make_layers(device), **BUCKET_FOR_EACH_LAYER)


def launches(model):
    return sum(group.grad_reduce_handle is not None for group in model.bucket_groups)


def step(model, backward_passes=1):
    """Returns how many reductions were under way when backward ended."""
    model.zero_grad_buffer()
    for _ in range(backward_passes):
        loss_along(model.module, ALL, torch.ones(jobs.WIDTH)).backward()
    early = launches(model)
    model.finish_grad_sync()
    return early


def test_reductions_overlap_from_the_second_step_and_the_model_can_be_freed():
    def work(device):
        model = new_model(device)
        early, reference = [step(model) for _ in range(3)], weakref.ref(model)
        del model
        gc.collect()
        return early, reference() is None

    assert on_ranks(MEGATRON, work, 2) == [([0, 3, 3], True)] * 2


def test_every_chunk_of_an_interleaved_model_overlaps():
    early = []

    def watched(config, stages):
        models = overlapped(config, stages)
        finalize = config.finalize_model_grads_func

        def note_and_finalize(*args, **kwargs):
            early.append([launches(model) == len(model.bucket_groups) for model in models])
            finalize(*args, **kwargs)

        config.finalize_model_grads_func = note_and_finalize
        return models

    def work(device):
        pipeline(device, chunks=2, steps=2, wrap=watched)
        return early[-1]

    assert on_ranks(MEGATRON, work, 2) == [[True, True]] * 2


def test_a_layer_in_two_reentrant_checkpoints():
    def work(device):
        torch.manual_seed(0)
        model, x = new_model(device), torch.ones(jobs.WIDTH, requires_grad=True)
        layer = model.module[1]
        reference = copy.deepcopy(layer)
        reference(reference(x)).sum().backward()
        for _ in range(2):
            model.zero_grad_buffer()
            checkpoint(layer, checkpoint(layer, x, use_reentrant=True), use_reentrant=True).sum().backward()
            model.finish_grad_sync()
        return [("weight", layer.weight.main_grad, reference.weight.grad)]

    assert_right(MEGATRON, Fixture("twice", "", work))


def test_a_gradient_after_its_reduction_is_an_error():
    def work(device):
        model = new_model(device)
        step(model)
        step(model, backward_passes=2)

    with pytest.raises(RanksCrashed, match=r"\d\.weight got a gradient after the reduction of its bucket began"):
        on_ranks(MEGATRON, work, 2)


def test_a_step_that_was_never_finished_is_an_error():
    def work(device):
        model = new_model(device)
        step(model)
        model.zero_grad_buffer()
        model.start_grad_sync()
        step(model)

    with pytest.raises(RanksCrashed, match="ended without finish_grad_sync"):
        on_ranks(MEGATRON, work, 2)


def test_the_patch_can_come_and_go_between_steps():
    def work(device):
        ds_gradfix.revert()
        model, sums = new_model(device), []
        for switch in (ds_gradfix.revert, ds_gradfix.apply, ds_gradfix.revert):
            switch()
            for _ in range(2):
                step(model)
                sums.append(model.module[0].weight.main_grad.clone())
        return all(torch.equal(sums[0], other) for other in sums)

    assert on_ranks(MEGATRON, work, 2) == [True, True]


def test_a_rank_without_the_plugin_is_named():
    def work(device):
        os.environ["DS_GRADFIX_TIMEOUT"] = "0.3"
        if dist.get_rank() == 1:
            ds_gradfix.revert()
        step(new_model(device))

    with pytest.raises(RanksCrashed, match="rank 1 did not confirm the ds_gradfix patches for megatron-core"):
        on_ranks(MEGATRON, work, 2)


def test_a_rank_without_the_plugin_is_named_without_overlap_too():
    def work(device):
        os.environ["DS_GRADFIX_TIMEOUT"] = "0.3"
        if dist.get_rank() == 1:
            ds_gradfix.revert()
        step(jobs.data_parallel(jobs.start(device), make_layers(device)))

    with pytest.raises(RanksCrashed, match="rank 1 did not confirm the ds_gradfix patches for megatron-core"):
        on_ranks(MEGATRON, work, 2)


def test_an_order_that_all_ranks_change_together_is_not_reported():
    def work(device):
        before = ds_gradfix.report()
        routed(device, lambda step, rank: [2, 0, 1] if step else ALL)
        return ds_gradfix.report() == before

    assert on_ranks(MEGATRON, work, 2) == [True, True]
