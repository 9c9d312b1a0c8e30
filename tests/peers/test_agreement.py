"""The handshake between ranks: across new process groups, and with ranks that are slow or gone."""

import datetime
import logging.handlers
import os
import time

import pytest
import torch
import torch.distributed as dist
from support import require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.peers.agreement import Agreement
from ds_gradfix.peers.handshake import Handshake
from ds_gradfix.verify.ranks import RanksCrashed, run_ranks
from ds_gradfix.verify.trial import on_ranks


def join(store, rank, seconds=60):
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=seconds))


@pytest.mark.parametrize("store_is_kept", [False, True])
@pytest.mark.parametrize("posts_of_the_lost_rank", [0, 1, 2])
def test_a_spare_takes_the_place_of_a_rank(tmp_path, store_is_kept, posts_of_the_lost_rank):
    def work():
        process, old_store = dist.get_rank(), dist.distributed_c10d._get_default_store()
        said = None
        dist.barrier()  # or a rank could leave while another is still connecting to it
        for attempt, members in enumerate([(0, 1), (0, 2)]):
            if dist.is_initialized():
                dist.destroy_process_group()
            if process not in members:
                continue
            join(dist.FileStore(str(tmp_path / f"group {attempt}"), 2), members.index(process))
            if store_is_kept:  # for our keys only: gloo itself would race to read its old addresses
                dist.distributed_c10d._get_default_store = lambda: old_store
            if attempt == 0:
                for _ in range(posts_of_the_lost_rank if process else 2):
                    Agreement("patch", "old")
            else:
                agreement = Agreement("patch", f"process {process}")
                dist.barrier()
                said = agreement.statements()
            dist.barrier()
        return said

    assert run_ranks(work, 3)[::2] == [{0: "process 0", 1: "process 2"}] * 2


def test_a_slow_rank_is_awaited_and_logged():
    def work():
        os.environ["DS_GRADFIX_TIMEOUT"] = "0.05"
        log = logging.handlers.BufferingHandler(100)
        logging.getLogger("ds_gradfix").addHandler(log)
        while dist.get_rank() == 1 and not dist.distributed_c10d._get_default_store().add("logged", 0):
            time.sleep(0.01)
        log.addFilter(lambda record: dist.distributed_c10d._get_default_store().add("logged", 1))
        Agreement("patch", "same").wait("reach its first step").check()
        return [record.getMessage() for record in log.buffer]

    assert "rank 0 has waited 0.05 s for rank 1 to reach its first step" in run_ranks(work, 2)[0][0]


def test_the_wait_ends_with_the_timeout_of_the_process_group():
    def work():
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.3))
        if dist.get_rank() == 0:
            Agreement("patch", "same").wait("reach its first step")

    with pytest.raises(RanksCrashed, match=r"rank 1 did not reach its first step within 0\.3 s, the timeout of the"):
        run_ranks(work, 2)


def test_a_handshake_ends_with_its_default_group(tmp_path):
    def work():
        process, handshake = dist.get_rank(), Handshake("toy")
        dist.barrier()  # or a rank could leave while another is still connecting to it
        for attempt, members in enumerate([(0, 1), (0, 2)]):
            if dist.is_initialized():
                dist.destroy_process_group()
            if process in members:
                join(dist.FileStore(str(tmp_path / f"group {attempt}"), 2), members.index(process))
                handshake.post(None)
                dist.barrier()
                handshake.confirm(None, met=(0, 1))
                dist.barrier()
        return process

    assert run_ranks(work, 3) == [0, 1, 2]


@pytest.mark.parametrize("stage", [0, 2])
def test_a_rank_that_is_slow_to_build_its_engine_is_awaited(stage):
    """On a group that is not new, nothing in the constructor holds the source of the broadcast back."""
    require(DEEPSPEED)

    def work(device):
        import deepspeed
        from deepspeed.utils import groups

        os.environ["DS_GRADFIX_TIMEOUT"] = "0.05"
        deepspeed.init_distributed("gloo")
        groups._clone_world_group()
        deepspeed.DeepSpeedEngine._broadcast_model = lambda engine: None  # as if its sends were buffered
        time.sleep(0.5 * dist.get_rank())
        model = torch.nn.Linear(2, 2)
        config = {"train_batch_size": 2, "zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)[0]
        engine.backward(engine(torch.ones(1, 2)).sum())
        engine.step()
        return engine.global_steps

    assert on_ranks(DEEPSPEED, work, 2) == [1, 1]
