"""What ranks that serve one another still cannot do ends in an error that names it."""

import datetime
import logging
import os
import time
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from diverging_support import SHARDED, Pair, enabled, on_two_ranks  # noqa: F401
from torch import nn
from zero_support import assert_names_a_rank_without

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import WIDTH, Net, zero
from ds_gradfix.verify.fixtures.deepspeed.diverging_ranks import PATCH_ID
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("enabled")]


def assert_raises(work, match, ranks=2):
    with pytest.raises(RanksCrashed, match=match):
        on_ranks(DEEPSPEED, lambda device: work(), ranks)


class _CallInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, call):
        ctx.call = call
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.call()
        return gradient, None


def calling(names, in_backward=False, group=None):
    """A model whose branches in `names` hold a collective. It changes no result, so that plain PyTorch needs none."""

    def call():
        if group is not dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(torch.ones(1), group=group)

    class Branch(nn.Linear):
        def forward(self, x):
            if hasattr(self.weight, "ds_id"):
                x = _CallInBackward.apply(x, call) if in_backward else call() or x
            return super().forward(x)

    def model():
        network = Net("abc")
        network.branches.update({name: Branch(WIDTH, WIDTH) for name in names})
        return network

    return model


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_collective_in_a_module_that_all_ranks_run_is_fine(in_backward):
    def work():
        pair = Pair(model=calling("b", in_backward))
        pair.backward(["ab", "bc"], ["bc", "b"])
        pair.step()

    on_two_ranks(work)


@pytest.mark.parametrize(
    ("routes", "in_backward", "words"),
    [
        ((["a"], ["b"]), False, r"rank 0 calls allreduce in branches.a .*; rank 1 calls allreduce in branches.b"),
        ((["a"], ["b"]), True, r"rank 0 calls allreduce in the backward of branches.a .*the backward of branches.b"),
        ((["a", "c"], ["c", "a"]), False, r"branches.a \(pass 1\); rank 1 has ended a backward pass. A collective"),
    ],
    ids=["other module", "in backward", "other micro-batch"],
)
def test_a_collective_in_a_module_that_some_ranks_skip(routes, in_backward, words):
    assert_raises(lambda: Pair(model=calling("ab", in_backward)).backward(*routes), words)


def test_a_collective_that_ranks_reach_in_different_passes():
    @torch.no_grad()
    def evaluate(pair):
        for route in ("ac", "ca")[dist.get_rank()]:
            pair.loss(pair.engine, 0, route)

    assert_raises(lambda: evaluate(Pair(model=calling("a"))), r"\(pass 1 without gradients\); .*\(pass 2 without")


def test_a_wrong_pair_in_a_group_of_some_ranks_stops_the_step():
    def work():
        pair = Pair(zero(3), calling("ab", group=dist.new_group([0, 1])))
        for routes in "ccc", "aac", "abc":  # after a step the weights are at hand, so no rank waits for shards
            pair.backward(*routes)
            pair.engine.step()

    assert_raises(work, r"wrong ones .*rank 0 called allreduce in branches.a .*rank 1 called .* in branches.b", 3)


@pytest.mark.parametrize("owner", ["module", "optimizer"])
def test_gradients_that_only_one_rank_drops(owner):
    def work():
        pair = Pair()
        pair.backward(["a"], ["b"])
        if dist.get_rank() == 1:
            getattr(pair.engine, owner).zero_grad()
        pair.backward(["a"], ["b"])
        pair.engine.step()

    assert_raises(work, "rank 1 has dropped gradients that rank 0 has kept")


def test_a_rank_that_finishes_a_step_early():
    def work():
        pair = Pair()
        if dist.get_rank() == 1:
            return dist.destroy_process_group()
        pair.backward(["a"], [])
        pair.engine.step()

    assert_raises(work, "rank 0 takes a step with optimizer 1; rank 1 has finished")


def test_a_wait_that_cannot_serve_is_named_within_the_jobs_timeout(tmp_path):
    def work():
        import deepspeed

        rank, log = dist.get_rank(), BufferingHandler(100)
        dist.destroy_process_group()
        deepspeed.comm.comm.cdb = None
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=8))
        pair = Pair()
        os.environ["DS_GRADFIX_TIMEOUT"] = "1"
        logging.getLogger("ds_gradfix").addHandler(log)
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        try:
            pair.backward(["a"], [])
        except ds_gradfix.PeerError as error:
            raise RuntimeError(f"{log.buffer[0].getMessage()} / {error}") from None

    where = r"rank 0 gathers stem.weight, stem.bias; rank 1 waits in recv, called at test_\w+.py:\d+ in work"
    with pytest.raises(RanksCrashed, match=rf"will wait up to 8 s.* / .*none can go on: {where}"):
        on_two_ranks(work, idle_limit=None)


def test_a_slow_rank_is_waited_for():
    def work():
        pair = Pair()
        os.environ["DS_GRADFIX_TIMEOUT"] = "0.01"
        time.sleep(0.3 * dist.get_rank())
        pair.backward(["a"], ["b"])
        pair.step()

    on_two_ranks(work)


def test_hpz_is_refused():
    assert_raises(lambda: Pair(zero(3, zero_hpz_partition_size=2)), f"{PATCH_ID} does not support hpZ")


def test_tensor_parallel_replicas_are_refused():
    def work():
        import deepspeed

        rank = dist.get_rank()
        replicas = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        parts = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        mpu = SimpleNamespace(
            get_data_parallel_group=lambda: replicas,
            get_data_parallel_world_size=lambda: 2,
            get_data_parallel_rank=lambda: rank % 2,
            get_model_parallel_group=lambda: parts,
            get_model_parallel_world_size=lambda: 2,
            get_model_parallel_rank=lambda: rank // 2,
        )
        deepspeed.initialize(model=Net(), config={"train_micro_batch_size_per_gpu": 1, **SHARDED}, mpu=mpu)

    assert_raises(work, "does not support parameters that are sharded over only some ranks", 4)


def test_an_optimizer_from_before_the_patch_is_refused(monkeypatch):
    def work():
        pair = Pair()
        ds_gradfix.apply(enable=[PATCH_ID])
        pair.backward(["a"], ["a"])

    monkeypatch.delenv("DS_GRADFIX_ENABLE")
    assert_raises(work, "must be on before deepspeed.initialize")


def test_a_rank_with_only_the_default_patches_is_named():
    def switch_off():
        del os.environ["DS_GRADFIX_ENABLE"]
        ds_gradfix.apply()

    assert_names_a_rank_without(zero(3), switch_off, f"ranks disagree.*{PATCH_ID}")
