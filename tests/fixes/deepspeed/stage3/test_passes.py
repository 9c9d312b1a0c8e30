"""ZeRO-3 under checkpoints and retained graphs: right gradients, and no weight gathered for longer."""

import functools
from types import SimpleNamespace

import pytest
import torch
from stage3_support import assert_keeps_its_bits
from support import require
from torch.utils.checkpoint import checkpoint
from zero_support import assert_matches

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, HALF_TOLERANCE, Net, engine_loop, train, zero
from ds_gradfix.verify.fixtures.deepspeed.stage3_modules import (
    Delegating,
    FrozenInCheckpoint,
    Gain,
    OddSizes,
    releasing,
    two_passes_loop,
)
from ds_gradfix.verify.fixtures.deepspeed.zero import Checkpointed
from ds_gradfix.verify.fixtures.deepspeed.zero_old_torch import without_node_lookup
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import on_ranks

NO_PREFETCH = releasing(stage3_prefetch_bucket_size=0)
needs_frames = pytest.mark.skipif(torch.__version__ < "2.1", reason="this torch's checkpoint compares no shapes")


def checking_releases(loop, frozen=False):
    """When backward reaches the stem, it has let go of every other weight, or of every frozen one."""

    def checked(engine, forwards):
        held, stem = [], engine.module.stem
        others = {n: p for n, p in engine.module.named_parameters() if "stem" not in n and p.requires_grad != frozen}

        def note(gradient):
            held.append([name for name, param in others.items() if param.numel()])

        with stem.weight.register_hook(note):
            loop(engine, forwards)
        assert held and not any(held), held

    return checked


class FrozenBetweenLayers(FrozenInCheckpoint):
    def logits(self, x, route):
        return super().logits(x, route[0])


@pytest.mark.parametrize("unused_result", [False, True])
def test_frozen_weights_are_released_after_their_backward(unused_result):
    model = functools.partial(FrozenBetweenLayers, unused_result)
    assert_matches(NO_PREFETCH, 2, model=model, loop=checking_releases(engine_loop, frozen=True), micro_batches=2)


def test_frozen_weights_in_a_checkpoint_with_offload_and_bf16():
    config = {**zero(3, offload=True), **BF16}
    assert_matches(config, 1, model=FrozenInCheckpoint, micro_batches=2, tolerance=HALF_TOLERANCE)


@needs_frames
def test_a_recomputation_that_really_differs_is_still_an_error():
    class Fickle(Net):
        def __init__(self):
            super().__init__()
            self.gain = Gain().requires_grad_(False)

        def logits(self, x, route):
            rows = iter([3, 2])
            return checkpoint(lambda h: self.gain(h)[: next(rows)].tanh(), self.stem(x), use_reentrant=False)

    require(DEEPSPEED)
    with pytest.raises(RanksCrashed, match="different metadata"):
        on_ranks(DEEPSPEED, lambda device: train(device, releasing(), model=Fickle), 1)


@pytest.mark.parametrize("offload", [False, True])
def test_each_pass_over_a_retained_graph_releases_the_weights(offload):
    config = releasing(offload=offload, stage3_prefetch_bucket_size=0)
    assert_matches(config, 1, loop=checking_releases(two_passes_loop), micro_batches=2)


def test_a_retained_graph_with_a_checkpoint():
    assert_matches(releasing(), 1, model=FrozenInCheckpoint, loop=two_passes_loop, micro_batches=2)


def test_autograd_grad_may_come_first():
    def loop(engine, forwards):
        hidden = []
        for forward in forwards:
            with engine.module.stem.register_forward_hook(lambda module, inputs, output: hidden.append(output)):
                loss = forward(engine)
            torch.autograd.grad(loss, hidden.pop(), retain_graph=True)
            engine.backward(loss)
            engine.step()

    assert_matches(releasing(), 1, loop=loop, micro_batches=2)


def test_a_graph_that_is_retained_in_vain_changes_nothing():
    def loop(engine, forwards):
        for forward in forwards:
            engine.backward(forward(engine), retain_graph=True)
            engine.step()

    assert_keeps_its_bits("zero-stage3-retained-graph", NO_PREFETCH, 1, loop=checking_releases(loop), micro_batches=2)


@pytest.mark.parametrize(("bucket", "offload"), [(24, False), (1000, True)])
def test_a_layer_in_several_reentrant_checkpoints(bucket, offload):
    config = releasing(offload=offload, reduce_bucket_size=bucket)
    assert_matches(config, 2, model=Checkpointed, route=lambda batch: "aaba", micro_batches=2)


def test_a_layer_may_begin_to_repeat_in_a_later_step():
    assert_matches(releasing(), 1, model=Checkpointed, route=lambda batch: "ab" + "a" * batch.step, micro_batches=1)


def test_reentrant_checkpoints_without_a_repeat_keep_their_bits():
    assert_keeps_its_bits(
        "zero-stage3-repeated-gradient", releasing(reduce_bucket_size=30), 3, model=Checkpointed, micro_batches=2
    )


def test_nested_wrappers_with_weights_of_their_own():
    class Scaled(Delegating):
        def __init__(self, inner):
            super().__init__(inner)
            self.scale = torch.nn.Parameter(torch.rand(4) + 0.5)

        def forward(self, hidden):
            return self.scale * self.inner(hidden)

    class Wrapped(Net):
        def __init__(self):
            super().__init__()
            self.head = Scaled(Delegating(self.head))

    assert_matches(releasing(), 1, model=Wrapped, micro_batches=2, runs_on=">=0.16.5")


def test_a_fetch_by_all_reduce_on_three_ranks():
    def loop(engine, forwards):
        for param in engine.module.parameters():
            shard = param.ds_tensor.data
            shard[max(param.ds_numel - torch.distributed.get_rank() * len(shard), 0) :] = float("nan")
        engine_loop(engine, forwards)

    config = releasing(stage3_use_all_reduce_for_fetch_params=True)
    assert_matches(config, 3, model=OddSizes, loop=loop, micro_batches=2)


def test_zero3_on_a_stand_in_for_an_old_torch():
    require(DEEPSPEED)
    assert max(on_ranks(DEEPSPEED, lambda device: compare(without_node_lookup(device, 3)).error, 1)) < 1e-4


def test_a_model_that_returns_an_object_may_have_an_input_that_needs_a_gradient():
    class Judge(Net):
        def forward(self, x, target, route):
            return SimpleNamespace(loss=super().forward(x, target, route))

        def loss(self, call, x, target, route):
            return call(x.clone().requires_grad_(), target, route).loss

    assert_matches(releasing(), 1, model=Judge, micro_batches=2)
