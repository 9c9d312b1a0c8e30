"""What a rank spends on its peers does not grow with their number, and a job may have none that answer."""

import os

import psutil
import pytest
import torch
import torch.distributed as dist
from support import require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.peers import tree
from ds_gradfix.peers.hosts import host_group
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import Net, start_engine, zero
from ds_gradfix.verify.ranks import run_ranks
from ds_gradfix.verify.trial import on_ranks


def train(engine, *routes):
    for route in routes:
        engine.backward(engine(torch.ones(3, 4), torch.ones(3, 4), route))
        engine.step()
    return engine.global_steps


@pytest.mark.parametrize("stage", [2, 3])
def test_leaving_a_recorded_order_takes_no_request_for_each_peer(stage):
    def work(device):
        engine, reads = start_engine(Net("ab"), zero(stage)), []
        train(engine, "ab", "ab", "ab")
        dist.Store.get = lambda store, key, get=dist.Store.get: reads.append(key) or get(store, key)
        train(engine, "a")
        return len([key for key in reads if not key.endswith("latest")])  # which a rank asks for while it waits

    require(DEEPSPEED)
    few, many = (max(on_ranks(DEEPSPEED, work, ranks, idle_limit=None)) for ranks in (2, 5))
    assert many <= few + 1


def test_a_rank_holds_sockets_for_its_neighbours_in_a_tree_alone():
    def work():
        before = psutil.Process().num_fds()
        assert host_group("test", None, torch.device("cuda")).least([dist.get_rank() + 1]) == [1]
        return psutil.Process().num_fds() - before

    assert run_ranks(work, 6) == [tree.FAN_OUT, 3, 1, 1, 1, 1]


@pytest.mark.parametrize("counts", [(0, 1), (2, 0), (1, 1)])
def test_nodes_may_have_restarted_different_numbers_of_times(counts):
    def work(device):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(counts[dist.get_rank()])
        return train(start_engine(Net("ab"), zero(3)), "ab", "ab")

    require(DEEPSPEED)
    assert on_ranks(DEEPSPEED, work, 2) == [2, 2]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_dry_run_on_torchs_fake_process_group(stage):
    def work(device):
        import deepspeed
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.destroy_process_group()
        deepspeed.comm.comm.cdb = None
        os.environ["WORLD_SIZE"] = "64"
        dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
        deepspeed.init_distributed("fake", auto_mpi_discovery=False)
        return train(start_engine(Net("ab"), zero(stage)), "ab", "ab", "a")

    require(DEEPSPEED)
    assert on_ranks(DEEPSPEED, work, 1) == [3]
