"""ZeRO-3 ranks that run different modules stop with an error, and ranks that vary alike do not."""

import pytest
import torch
from jobs.job import Action, Config, Job
from jobs.outcome import outcome_of
from jobs.script import Script
from support import require
from zero_support import any_shared_route, assert_matches, assert_names_a_rank_without, assert_refused

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import Net, squared_error, zero
from ds_gradfix.verify.fixtures.deepspeed.zero import DIVERGED, branch_by_rank
from ds_gradfix.verify.trial import on_ranks

SHARDED = zero(3, stage3_param_persistence_threshold=0, stage3_prefetch_bucket_size=30)
CONFIGS = pytest.mark.parametrize("config", [SHARDED, zero(3)], ids=["sharded", "persistent"])


@CONFIGS
def test_a_module_that_one_rank_skips_from_the_start(config):
    assert_refused(
        config,
        2,
        DIVERGED,
        "branches.b.weight",
        '"enable": ["zero-stage3-diverging-ranks"]',
        "set_z3_leaf_modules",
        route=lambda b: "ab"[: 2 - b.rank],
    )


@CONFIGS
def test_a_module_that_one_rank_first_runs_later(config):
    assert_refused(config, 2, DIVERGED, "rank 1 runs branches.b", route=lambda b: "ab" if b == (1, 2, 1) else "a")


def test_a_call_on_one_rank_while_the_order_is_recorded():
    require(DEEPSPEED)
    job = Job(Config(3, ranks=2, persistent=True), steps=((), (Action("embed"),), ()))
    assert f"{DIVERGED}: they ran different modules while DeepSpeed was recording" in outcome_of(job).detail


def test_after_training_one_rank_can_call_a_module_that_needs_no_gather():
    def work(device):
        script = Script(Job(Config(3, ranks=2, persistent=True), steps=((), (), ())), folder=None)
        wrong, _ = script.run()
        script.embed(Action("embed"))
        torch.distributed.barrier()
        return wrong

    require(DEEPSPEED)
    assert on_ranks(DEEPSPEED, work, 2) == ["", ""]


class PicksAParameter(Net):
    """Its ranks run the same modules, so only their gradients tell them apart."""

    def __init__(self):
        super().__init__("")
        self.a, self.b = (torch.nn.Parameter(torch.randn(4)) for _ in "ab")

    def forward(self, x, target, route):
        return squared_error(self.logits(x, "") * getattr(self, route), target)


def test_different_parameters_of_one_module_are_named_before_the_update():
    words = (DIVERGED, "rank 0 reduces the gradients of a, but rank 1 reduces the gradients of b")
    assert_refused(SHARDED, 2, *words, model=PicksAParameter, route=lambda b: "b" if b == (1, 2, 1) else "a")


@CONFIGS
def test_ranks_that_vary_alike_train(config):
    assert_matches(config, 2, route=any_shared_route, micro_batches=2, steps=5)


class AddsTheOthersTimesZero(Net):
    def logits(self, x, route):
        hidden = self.stem(x).tanh()
        for name, branch in self.branches.items():
            hidden = hidden + branch(hidden).tanh() * float(name in route)
        return self.head(hidden)


class Router(torch.nn.ModuleDict):
    def forward(self, hidden, route):
        return self[route](hidden)


class BranchesInALeaf(Net):
    def __init__(self):
        from deepspeed.utils import set_z3_leaf_modules

        super().__init__()
        self.branches = Router(self.branches)
        set_z3_leaf_modules(self, [Router])

    def logits(self, x, route):
        return self.head(self.branches(self.stem(x).tanh(), route))


@pytest.mark.parametrize("model", [AddsTheOthersTimesZero, BranchesInALeaf])
def test_the_ways_out_that_the_error_names_work(model):
    assert_matches(SHARDED, 2, model=model, route=branch_by_rank, micro_batches=2)


class BranchesInALeafThatIsNeverCalled(BranchesInALeaf):
    def logits(self, x, route):
        return self.head(self.branches[route](self.stem(x).tanh()))


def test_parameters_that_are_gathered_one_by_one_are_compared_too():
    words = (DIVERGED, "on its own", "branches.")
    assert_refused(SHARDED, 2, *words, model=BranchesInALeafThatIsNeverCalled, route=branch_by_rank)


def test_a_rank_without_the_plugin_is_named():
    assert_names_a_rank_without(zero(3))
