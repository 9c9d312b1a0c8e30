"""The emulated "nccl" gives NCCL's results, and fails where NCCL would and gloo would not."""

import os

import pytest
import torch
import torch.distributed as dist
from stand_ins.emulated_cuda import take_findings

from ds_gradfix.verify.ranks import RanksCrashed, RanksHung
from emulated.ranks import run_emulated_ranks


@pytest.mark.parametrize("eager", [False, True])
def test_collectives_give_the_right_numbers_without_a_host_wait(eager):
    def work(device):
        dist.new_group([0])
        group, mine = dist.new_group([0, 1]), torch.arange(2.0, device=device) + 2 * dist.get_rank()
        results = [mine.clone(), mine.clone(), mine.clone(), mine.new_empty(4), mine.new_empty(1), mine.new_empty(2)]
        dist.all_reduce(results[0], group=group)
        dist.all_reduce(results[1], dist.ReduceOp.AVG)
        dist.broadcast(results[2], 1)
        dist.all_gather_into_tensor(results[3], mine)
        dist.reduce_scatter_tensor(results[4], mine)
        dist.all_to_all_single(results[5], mine)
        assert not any(take_findings())
        assert dist.get_backend(group) == "nccl"
        return [result.tolist() for result in results]

    same = [[2, 4], [1, 2], [2, 3], [0, 1, 2, 3]]
    assert run_emulated_ranks(work, 2, eager) == [[*same, [2], [0, 2]], [*same, [4], [1, 3]]]


def test_using_a_tensor_before_its_collective_is_waited_for_is_a_race():
    def races(device, waits):
        tensor = torch.ones(2, device=device)
        handle = dist.all_reduce(tensor, async_op=True)
        if waits:
            handle.wait()
        tensor.sum()
        return len(take_findings().races)

    assert run_emulated_ranks(lambda device: (races(device, False), races(device, True)), 2) == [(1, 0)] * 2


def reduce_on_one_gpu(device):
    torch.cuda.set_device(0)
    dist.all_reduce(torch.ones(1, device="cuda"))


REFUSED = {
    "No backend type associated": lambda device: dist.all_reduce(torch.ones(1)),
    "must be contiguous": lambda device: dist.all_reduce(torch.ones(4, device=device)[::2]),
    "not supported for NCCL": lambda device: dist.all_reduce(torch.ones(1, dtype=torch.int16, device=device)),
    "this rank's device is": lambda device: dist.all_reduce(torch.ones(1, device="cuda:2")),
    "collectives differ": lambda device: dist.all_reduce(torch.ones(1 + dist.get_rank(), device=device)),
    "Duplicate GPU": reduce_on_one_gpu,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_nccl_would_not_do_raises(message):
    with pytest.raises(RanksCrashed, match=message):
        run_emulated_ranks(REFUSED[message], 2)


def test_ranks_that_claim_different_hosts_may_share_a_gpu():
    def work(device):
        os.environ["NCCL_HOSTID"] = f"host {dist.get_rank()}"
        return reduce_on_one_gpu(device)

    assert run_emulated_ranks(work, 2) == [None, None]


def test_tags_are_ignored():
    def work(device):
        tensors = [torch.full((1,), float(tag), device=device) for tag in (1, 2)]
        for tag in (1, 2) if dist.get_rank() else (2, 1):
            (dist.recv if dist.get_rank() else dist.send)(tensors[tag - 1], 1 - dist.get_rank(), tag=tag)
        return torch.cat(tensors).tolist()

    assert run_emulated_ranks(work, 2)[1] == [2, 1]


def test_crossed_sends_hang_unless_they_are_batched():
    def operations(device):
        peer = 1 - dist.get_rank()
        sent, received = torch.full((1,), float(peer), device=device), torch.empty(1, device=device)
        return dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)

    def batched(device):
        send, receive = operations(device)
        (handle,) = dist.batch_isend_irecv([send, receive])
        handle.wait()
        return receive.tensor.item()

    def singly(device):
        for handle in [each.op(each.tensor, each.peer) for each in operations(device)]:
            handle.wait()

    assert run_emulated_ranks(batched, 2) == [0, 1]
    with pytest.raises(RanksHung):
        run_emulated_ranks(singly, 2, idle_limit=1)
