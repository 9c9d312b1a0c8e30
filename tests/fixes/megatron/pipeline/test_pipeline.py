"""Megatron-Core's schedules, GPTModel and tied embeddings, beyond the shipped fixtures."""

import importlib
import os
import sys
from functools import partial
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from support import assert_proves, assert_right, forked, require, state_of

import ds_gradfix
from ds_gradfix.fixes import MEGATRON
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.megatron import jobs
from ds_gradfix.verify.fixtures.megatron.gpt import RECOMPUTE, gpt, selectively_recomputed_norm
from ds_gradfix.verify.fixtures.megatron.stages import (
    RAGGED,
    constant_loss,
    detached_input,
    pipeline,
    plain,
    view_output,
)
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def megatron():
    require(MEGATRON)


def cut_in_the_middle(layers, x, where):
    return plain(layers, x.detach() if where.stage == 1 and where.micro_batch % 2 else x, where)


def sometimes_constant(layers, x, where):
    output = plain(layers, x, where)
    return output.detach() if where.stage == 1 and where.micro_batch == 3 else output


def empty_middle(layers, x, where):
    return x if where.stage == 1 else plain(layers, x, where)


def strided_view(layers, x, where):
    return plain(layers, x, where).transpose(0, 1).contiguous().transpose(0, 1)


FREED = {"deallocate_pipeline_outputs": True}
OVERLAPPED = {"chunks": 2, "batch_p2p_comm": False, "overlap_p2p_comm": True}
BLOCK = {**RECOMPUTE, "recompute_method": "block"}
JOBS = {
    "constant_loss": (2, partial(pipeline, compute=constant_loss, grad_scale_func=lambda loss: 1 * loss, **FREED)),
    "detached_interleaved": (2, partial(pipeline, compute=detached_input, chunks=2, **FREED)),
    "detached_overlapped": (2, partial(pipeline, compute=detached_input, **OVERLAPPED)),
    "detached_ragged": (2, partial(pipeline, compute=detached_input, chunks=2, **RAGGED)),
    "cut_in_the_middle": (3, partial(pipeline, compute=cut_in_the_middle, stages=3)),
    "constant_middle": (3, partial(pipeline, compute=sometimes_constant, stages=3, **FREED)),
    "two_frozen_stages": (3, partial(pipeline, stages=3, frozen=2, **FREED)),
    "frozen_first_chunk": (2, partial(pipeline, chunks=2, frozen=1)),
    "stage_returns_its_input": (3, partial(pipeline, compute=empty_middle, stages=3, **FREED)),
    "strided_view": (2, partial(pipeline, compute=strided_view, **FREED)),
    "view_overlapped": (2, partial(pipeline, compute=view_output, **OVERLAPPED, **FREED)),
    "interleaved_short": (2, partial(pipeline, chunks=2, micro_batches=2)),
    "interleaved_long": (2, partial(pipeline, chunks=3, micro_batches=8, steps=2)),
    "gpt_without_pipeline": (1, partial(gpt, frozen="^embedding", layers=2, **RECOMPUTE)),
    "gpt_frozen_bottom_layer": (2, partial(gpt, frozen=r"^embedding|layers\.0", layers=2, **RECOMPUTE)),
    "gpt_one_trainable_matrix": (2, partial(gpt, frozen="^(?!.*linear_fc2.weight)", tied=True, layers=2, **BLOCK)),
    "gpt_interleaved_tied": (2, partial(gpt, tied=True, chunks=2)),
    "gpt_interleaved_frozen": (2, partial(gpt, frozen="^embedding|^output", tied=True, chunks=2, **RECOMPUTE)),
    "gpt_three_stages_tied": (3, partial(gpt, tied=True)),
}
RIGHT_ON_STOCK = {
    "three_stages_interleaved": (3, partial(pipeline, stages=3, chunks=2, micro_batches=6)),
    "ragged": (2, partial(pipeline, **RAGGED)),
    "gpt_frozen_stage_recompute": (2, partial(gpt, frozen=r"^embedding|layers\.0", **RECOMPUTE)),
    "gpt_frozen_embedding_selective": (
        2,
        partial(gpt, frozen="^embedding|qkv|input_l", recompute_granularity="selective"),
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_gradients_match_one_process(name):
    ranks, job = JOBS[name]
    assert_right(MEGATRON, Fixture(name, "", job, ranks))


@pytest.mark.parametrize("name", RIGHT_ON_STOCK)
def test_no_bit_changes(name):
    ranks, job = RIGHT_ON_STOCK[name]
    assert_proves(MEGATRON, Fixture(name, "", job, ranks))


def error_of(job, device):
    with pytest.raises(ds_gradfix.PeerError) as caught:
        job(device)
    return str(caught.value)


def test_every_stage_names_a_tied_weight_that_is_frozen_on_one():
    job = partial(gpt, frozen="^output", tied=True)
    for message in on_ranks(MEGATRON, partial(error_of, job), 3):
        assert "trainable on pipeline stage 0 and frozen on pipeline stage 2" in message


def tied_stages(device, tied):
    """Stages that share their last matrix, outside Megatron's DDP, so that their gradients are plain `.grad`s."""
    from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads

    config = jobs.start(device, 2)
    stage = torch.nn.Linear(2, 2)
    stage.config, stage.ddp_config, stage.pre_process = config, DistributedDataParallelConfig(), True
    stage.share_embeddings_and_output_weights, stage.shared_embedding_or_output_weight = tied, lambda: stage.weight
    stage.finish_grad_sync = lambda **options: None
    return stage, partial(finalize_model_grads, [stage])


def test_every_stage_names_a_weight_that_is_tied_on_one():
    def job(device):
        _, finalize = tied_stages(device, tied=dist.get_rank() == 0)
        finalize()

    for message in on_ranks(MEGATRON, partial(error_of, job), 2):
        assert "trainable on pipeline stage 0 and not tied on pipeline stage 1" in message


def test_a_tied_weight_unused_on_one_stage_and_frozen_there_later():
    def job(device):
        stage, finalize = tied_stages(device, tied=True)
        stage.weight.grad = torch.ones(2, 2) if dist.get_rank() else None
        finalize()
        summed = stage.weight.grad.tolist()
        stage.weight.requires_grad_(dist.get_rank() == 1).grad = None
        return summed, error_of(lambda device: finalize(), device)

    skip_unless_release(">=0.10")
    for summed, message in on_ranks(MEGATRON, job, 2):
        assert summed == [[1, 1], [1, 1]]
        assert "frozen on pipeline stage 0" in message


def skip_unless_release(releases):
    if obstacle := Fixture("", "", plain, runs_on=releases).obstacle(MEGATRON):
        pytest.skip(obstacle)


@pytest.mark.parametrize(("job", "releases"), [(partial(pipeline, chunks=2), "<0.20"), (partial(gpt, tied=True), "")])
def test_a_rank_without_the_plugin_is_named(job, releases):
    def work(device):
        os.environ["DS_GRADFIX_TIMEOUT"] = "0.3"
        if dist.get_rank() == 1:
            ds_gradfix.revert()
        job(device)

    skip_unless_release(releases)
    with pytest.raises(RanksCrashed, match="rank 1 did not confirm the ds_gradfix patches for megatron-core"):
        on_ranks(MEGATRON, work, 2)


def test_an_input_that_lost_requires_grad_is_not_zero_filled():
    def lose_flag(layers, x, where):
        if where.is_last:
            x.requires_grad_(False)
        return plain(layers, x, where)

    with pytest.raises(RanksCrashed, match="retain_grad"):
        on_ranks(MEGATRON, partial(pipeline, compute=lose_flag), 2)


def test_each_module_of_a_multimodule_stage_gets_an_answer():
    def work(device):
        from megatron.core.pipeline_parallel.schedules import backward_step_multimodule

        received = {"used": torch.ones(2, requires_grad=True), "ignored": [torch.ones(3, requires_grad=True)]}
        answers = backward_step_multimodule(received, received["used"].sum(), None, jobs.start(device), "language")
        return {name: answer.tolist() for name, answer in answers.items()}

    skip_unless_release(">=0.17")
    assert on_ranks(MEGATRON, work, 1) == [{"used": [1, 1], "ignored": [0, 0, 0]}]


def test_checkpoints_recompute_what_trains_and_only_that():
    def work(device):
        from megatron.core.tensor_parallel import checkpoint

        jobs.start(device)
        table, frozen, passes = torch.nn.Embedding(3, 2), torch.nn.Linear(2, 2).requires_grad_(False), []
        table.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        checkpoint(lambda ids: (table(ids), torch.ones(1), None), False, torch.tensor([1]))[0].sum().backward()
        hidden = [torch.ones(2, requires_grad=True)]  # where no search for modules finds it
        checkpoint(lambda x: frozen(x).detach() * 0 + hidden[0], False, torch.ones(2)).sum().backward()
        constant = checkpoint(frozen, False, torch.ones(2))
        return passes, table.weight.grad.sum().item(), hidden[0].grad.tolist(), constant.requires_grad

    assert on_ranks(MEGATRON, work, 1) == [([False, True], 2, [1, 1], False)]


def test_a_recomputed_mlp_that_returns_its_bias():
    options = {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}
    job = partial(gpt, frozen="^embedding|attention|layernorm", **options)
    assert_right(MEGATRON, Fixture("mlp", "", job, ranks=1, runs_on=">=0.12"))


def test_a_selectively_recomputed_norm_between_frozen_layers():
    job = partial(selectively_recomputed_norm, next_layer_trains=False)
    assert_proves(MEGATRON, Fixture("norm", "megatron-frozen-selective-recompute", job, ranks=1, runs_on=">=0.12"))


def test_the_fp8_checkpoint_with_a_stand_in_for_transformer_engine():
    def work(device):
        from megatron.core.tensor_parallel.random import CheckpointFunction

        def te_checkpoint(forward_func, distribute_saved_activations, get_rng_state_tracker, tp_group, *args):
            return CheckpointFunction.apply(forward_func, distribute_saved_activations, *args)

        stand_in = ModuleType("megatron.core.extensions.transformer_engine")
        sys.modules[stand_in.__name__] = stand_in
        stand_in.te_checkpoint = forked(te_checkpoint, "megatron")
        ds_gradfix.revert()
        ds_gradfix.apply()
        layer = torch.nn.Linear(2, 1)
        stand_in.te_checkpoint(layer, False, None, None, torch.ones(2)).sum().backward()
        return layer.weight.grad.tolist()

    assert on_ranks(MEGATRON, work, 1) == [[[1, 1]]]


def test_a_fixed_fork_under_an_old_number_is_left_alone():
    def fixed_order(*, tensor_send_next, tensor_send_prev, group):
        send_next_op = tensor_send_next
        send_prev_op = tensor_send_prev
        return [send_next_op, send_prev_op]

    def work(device):
        ds_gradfix.revert()
        importlib.import_module("megatron.core").__version__ = "0.16.1"
        p2p = importlib.import_module("megatron.core.pipeline_parallel.p2p_communication")
        p2p._batched_p2p_ops = forked(fixed_order, "megatron")
        ds_gradfix.apply()
        return state_of("megatron-p2p-order").state

    assert on_ranks(MEGATRON, work, 1) == [ds_gradfix.State.NOT_NEEDED]


@pytest.mark.parametrize("version", ["0.20.0", "0.22.0rc0", None])
def test_a_checkout_is_judged_by_its_code_whatever_it_calls_itself(version, tmp_path):
    """Megatron-DeepSpeed's own `megatron.core` gives no number, and pip's metadata describes another copy."""

    def job(device):
        ds_gradfix.revert()
        core = importlib.import_module("megatron.core")
        core.__version__, core.__file__ = version, str(tmp_path / "megatron" / "core" / "__init__.py")
        ds_gradfix.apply()
        assert state_of("megatron-p2p-order").version == version
        assert state_of("megatron-frozen-stage").state is ds_gradfix.State.NOT_NEEDED
        return pipeline(device, chunks=2)

    assert_right(MEGATRON, Fixture("checkout", "", job, runs_on=">=0.13,<0.20"))


def test_a_package_without_ddp_or_context_parallelism_needs_none_of_their_patches():
    """As in Megatron-DeepSpeed."""

    def work(device):
        ds_gradfix.revert()
        importlib.import_module("megatron.core").__version__ = "0.4.0+fork"
        sys.modules["megatron.core.distributed"] = None
        del sys.modules["megatron.core.parallel_state"].get_context_parallel_group
        ds_gradfix.apply()
        names = "frozen-tied", "tied-disagreement", "overlap-unused", "context-token-count"
        return {state_of(f"megatron-{name}").state for name in names}

    assert on_ranks(MEGATRON, work, 1) == [{ds_gradfix.State.NOT_NEEDED}]
