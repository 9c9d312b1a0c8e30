"""ZeRO-3 leaf modules train however they are called, with ranks that use different experts."""

import dataclasses
import functools

import pytest
import torch
from stage3_support import assert_keeps_its_bits
from support import require
from torch.utils.checkpoint import checkpoint
from zero_support import assert_matches

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import Net, engine_loop, start_engine, train, zero
from ds_gradfix.verify.fixtures.deepspeed.stage3_modules import releasing, two_passes_loop
from ds_gradfix.verify.fixtures.deepspeed.zero import LeafThatIsNeverCalled, branch_by_rank
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import on_ranks


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor


class Plain:
    def __init__(self, hidden):
        self.hidden = hidden


CONTAINERS = {
    "tuple": (lambda hidden: (hidden, None), lambda result: result[0]),
    "dict": (lambda hidden: {"hidden": hidden}, lambda result: result["hidden"]),
    "nested": (lambda hidden: (None, [hidden]), lambda result: result[1][0]),
    "dataclass": (Result, lambda result: result.hidden),
    "object": (Plain, lambda result: result.hidden),
}
CALLS = {
    "once": lambda leaf, x, hidden: leaf(hidden),
    "by_keyword": lambda leaf, x, hidden: leaf(hidden=hidden),
    "on_data": lambda leaf, x, hidden: leaf(x) + hidden,
    "twice": lambda leaf, x, hidden: leaf(leaf(hidden)),
    "checkpoint": lambda leaf, x, hidden: checkpoint(leaf, hidden, use_reentrant=False).tanh(),
    "reentrant_twice": lambda leaf, x, hidden: sum(checkpoint(leaf, h, use_reentrant=True) for h in (hidden, -hidden)),
}
HOOKS_THE_MODULE = ">=0.18.0"  # earlier releases refuse a leaf without a positional input that needs a gradient


class Experts(torch.nn.ModuleDict):
    def forward(self, *positional, route, pack, hidden=None):
        return pack(self[route](*positional or (hidden,)).tanh())


class AroundALeaf(Net):
    def __init__(self, container="tuple", call="once"):
        from deepspeed.utils import set_z3_leaf_modules

        super().__init__()
        self.branches, (self.pack, self.unpack), self.call = Experts(self.branches), CONTAINERS[container], CALLS[call]
        set_z3_leaf_modules(self, [Experts])

    def logits(self, x, route):
        def leaf(*args, **kwargs):
            return self.unpack(self.branches(*args, route=route, pack=self.pack, **kwargs))

        return self.head(self.call(leaf, x, self.stem(x).tanh()))


def options(container="tuple", call="once"):
    return {
        "model": functools.partial(AroundALeaf, container, call),
        "route": branch_by_rank,
        "micro_batches": 2,
        "steps": 2,
    }


@pytest.mark.parametrize(
    ("container", "call"),
    [
        *((container, "once") for container in ("dict", "nested", "dataclass", "object")),
        ("tuple", "twice"),
        ("dict", "twice"),
        ("dict", "checkpoint"),
        ("tuple", "reentrant_twice"),
    ],
)
def test_a_leaf_trains(container, call):
    assert_matches(releasing(), 2 if container in ("tuple", "dict") else 1, **options(container, call))


@pytest.mark.parametrize(("container", "call", "offload"), [("tuple", "by_keyword", False), ("dict", "on_data", True)])
def test_a_leaf_trains_without_a_positional_input_that_needs_a_gradient(container, call, offload):
    assert_matches(releasing(offload=offload), 2, runs_on=HOOKS_THE_MODULE, **options(container, call))


def test_a_leaf_trains_in_two_passes_over_one_graph():
    assert_matches(releasing(), 1, loop=two_passes_loop, **options())


def test_a_leaf_trains_under_a_direct_backward():
    def loop(engine, forwards):
        for forward in forwards:
            forward(engine).backward()
            engine.step()

    assert_matches(releasing(), 1, loop=loop, runs_on=">=0.18.3", **options("dict", "on_data"))


def test_a_leaf_that_stock_trains_keeps_its_bits():
    assert_keeps_its_bits("zero-stage3-leaf-gradients", releasing(reduce_bucket_size=30), 3, **options())


def test_a_leaf_that_returns_a_dict_is_reduced_before_backward_goes_on():
    def loop(engine, forwards):
        left, expert = [], engine.module.branches["a"].weight
        with engine.module.stem.weight.register_hook(lambda _: left.append(expert.grad is not None)):
            engine_loop(engine, forwards)
        assert left == [False] * len(forwards)

    assert_matches(releasing(reduce_bucket_size=1), 1, loop=loop, **options("dict"))


def test_a_gradient_after_the_last_pass_stops_the_step():
    def loop(engine, forwards):
        engine.backward(forwards[0](engine))
        expert = engine.module.branches["a"].weight
        expert.grad = torch.empty_like(expert)
        expert.grad.data = expert.new_ones(expert.ds_shape)
        engine.step()

    require(DEEPSPEED)
    with pytest.raises(RanksCrashed, match=r"branches.a.weight got a gradient that ZeRO-3 never reduced"):
        on_ranks(
            DEEPSPEED, lambda device: train(device, releasing(), loop=loop, **{**options(), "micro_batches": 1}), 1
        )


def test_a_leaf_goes_back_to_stocks_hook_when_the_patch_is_turned_off():
    def loop(engine, forwards):
        engine_loop(engine, forwards)
        ds_gradfix.apply(disable=["zero-stage3-leaf-gradients"])
        assert not any(isinstance(hook, functools.partial) for hook in engine.module.branches._backward_hooks.values())

    assert_matches(releasing(), 1, loop=loop, **options())


def test_a_leaf_that_is_never_called_may_use_another_part_in_a_later_step():
    def route(batch):
        return "ab" if batch.step == 3 else "a"

    assert_matches(releasing(), 2, model=LeafThatIsNeverCalled, route=route, micro_batches=1, steps=5)


def test_another_engines_pass_through_a_leaf_can_be_cleared():
    def loop(engine, forwards):
        rival = start_engine(torch.nn.Linear(1, 1), zero(1))
        rival.backward(rival(forwards[0](engine)[None]).sum())
        engine.module.zero_grad()
        engine_loop(engine, forwards)

    assert_matches(releasing(), 1, loop=loop, **options("dict"))
