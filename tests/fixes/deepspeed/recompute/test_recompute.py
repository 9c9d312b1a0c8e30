"""DeepSpeed's own activation checkpoints."""

from functools import partial

from scripted import assert_matches

from ds_gradfix.verify.fixtures.deepspeed.both_ways import batch
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import zero
from ds_gradfix.verify.fixtures.deepspeed.recomputing import checkpointed, two_passes_on_one_graph, under_autocast


def test_the_non_reentrant_checkpoint_under_autocast():
    assert_matches(partial(under_autocast, name="non_reentrant_checkpoint"), {}, 1)


def test_two_passes_under_zero():
    assert_matches(two_passes_on_one_graph, zero(2))


def test_a_second_pass_without_retain_graph_is_named():
    def script(build):
        engine = build()
        loss = checkpointed(engine)(engine.module, batch(engine, 0).requires_grad_()).sum()
        for _ in range(2):
            loss.backward()

    assert_matches(script, {}, 1, refusal="let go of its inputs")
