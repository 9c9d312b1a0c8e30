"""Jobs in which a patch could add a race, a host wait or a need for sockets between the hosts."""

import functools
import socket

import pytest
import torch
import torch.distributed as dist
from stand_ins.emulated_cuda import take_findings
from torch import nn

from ds_gradfix.boundary.slices import Slices
from ds_gradfix.fixes import DEEPSPEED, MEGATRON
from ds_gradfix.peers import routes
from ds_gradfix.peers.meeting import Meeting
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import fixtures_of, is_installed
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import Net, start_engine, zero
from ds_gradfix.verify.trial import STOCK, Plugin

from .ranks import on_emulated_ranks, run_emulated_ranks

MICRO_BATCHES = 2


class TwoStreams(Net):
    """A branch on a second stream, with the waits that torch asks for."""

    def logits(self, x, route):
        main, side = torch.cuda.current_stream(), vars(self).setdefault("side", torch.cuda.Stream())
        hidden = self.stem(x).tanh()
        side.wait_stream(main)
        hidden.record_stream(side)
        with torch.cuda.stream(side):
            a = self.branches["a"](hidden.detach()).tanh()
        b = self.branches["b"](hidden).tanh()
        main.wait_stream(side)
        a.record_stream(main)
        return self.head(a + b)


def data_parallel(model, config, route, device):
    engine = start_engine(model().to(device), {**config, "gradient_accumulation_steps": MICRO_BATCHES})
    x = torch.ones(3, 4, device=device)

    def step():
        for _ in range(MICRO_BATCHES):
            engine.backward(engine(x, x, route))
            engine.step()

    return step


def tied_pipeline(device):
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    layers = [TiedLayerSpec("both", nn.Linear, 4, 4)] * 2
    module = PipelineModule(layers, 2, loss_fn=nn.MSELoss(), partition_method="uniform")
    engine = start_engine(module, {"gradient_accumulation_steps": MICRO_BATCHES})
    return lambda: engine.train_batch(iter([(torch.ones(3, 4), torch.ones(3, 4))] * MICRO_BATCHES))


def findings(start, device):
    """The races of the whole job, and the host waits of a step once it has settled."""
    step, races = start(device), 0
    for _ in range(4):
        step()
        found = take_findings()
        races += sum(count for race, count in found.races.items() if race.kind == "race")
    return races, sum(found.host_waits.values())


@pytest.mark.parametrize(
    ("start", "waits_for_each_step"),
    [
        (functools.partial(data_parallel, TwoStreams, zero(2, reduce_bucket_size=45), ""), 0),
        (functools.partial(data_parallel, TwoStreams, zero(2, reduce_bucket_size=45, overlap_comm=True), ""), 0),
        (functools.partial(data_parallel, Net, zero(2, reduce_bucket_size=45, overlap_comm=True), "a"), 0),
        (functools.partial(data_parallel, Net, zero(3), "ab"), 1),
        (tied_pipeline, 0),
    ],
    ids=["two streams", "two streams with overlap", "never used", "zero3", "tied pipeline"],
)
def test_no_more_races_or_waits_than_stock(start, waits_for_each_step):
    work = functools.partial(findings, start)
    unwatched = Plugin(disable=("engine-written-weights",))  # its look at the weights is one wait a step
    for stock, patched in zip(*(on_emulated_ranks(DEEPSPEED, work, 2, plugin) for plugin in (STOCK, unwatched))):
        assert patched[0] <= stock[0]
        assert patched[1] <= stock[1] + waits_for_each_step


def test_slices_are_compared_once_a_schedule():
    def work(device):
        slices, tensor = Slices(None), torch.ones(8, device=device)
        for _ in range(MICRO_BATCHES):
            slices.join(slices.cut(tensor), (8,))
        return sum(take_findings().host_waits.values())

    assert run_emulated_ranks(work, 2) == [1, 1]


def _unreachable(*args):
    raise socket.timeout("timed out")


@pytest.mark.parametrize("can_connect", [True, False])
def test_tensor_parallel_ranks_learn_each_others_lengths(can_connect):
    def work(device):
        from ds_gradfix.fixes.tensor_parallel.gradients.peers import lengths_on_all_ranks

        if not can_connect:
            routes.knock = _unreachable
        return lengths_on_all_ranks(3 + dist.get_rank(), device), sum(take_findings().host_waits.values())

    assert run_emulated_ranks(work, 2) == [([3, 4], 0 if can_connect else 1)] * 2


@pytest.mark.parametrize(
    ("framework", "name"),
    [(DEEPSPEED, "pipeline_tied_on_one_stage"), (MEGATRON, "gpt_frozen_tied")],
)
def test_a_job_gives_the_same_bits_where_the_hosts_cannot_connect(framework, name):
    if not is_installed(framework.module):
        pytest.skip(f"{framework.name} is not installed")
    fixture = next(each for each in fixtures_of(framework) if each.name == name)

    def work(can_connect, device):
        find, ways = Meeting.first_way_that_works, []
        Meeting.first_way_that_works = lambda meeting: ways.append(find(meeting)) or ways[-1]
        if not can_connect and dist.get_rank() == 1:
            routes.knock = _unreachable  # a stand-in for a firewall
        result = compare(fixture.run(device))
        assert set(map(bool, ways)) == {can_connect}
        assert result.error <= fixture.tolerance
        waits = [place for place in take_findings().host_waits if "hosts.py" in place or "in_band.py" in place]
        assert bool(waits) != can_connect, waits
        return result.digest

    connected, without = (
        on_emulated_ranks(framework, functools.partial(work, each), fixture.ranks) for each in (True, False)
    )
    assert without == connected
