"""`overlap_param_gather` with modules that are skipped, reordered or bypassed."""

from functools import partial

import pytest
import torch
from support import assert_proves, assert_right, require

from ds_gradfix.fixes import MEGATRON
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.megatron import jobs
from ds_gradfix.verify.fixtures.megatron.gathers import gathered
from ds_gradfix.verify.fixtures.megatron.parallel import TOLERANCE
from ds_gradfix.verify.trial import on_ranks

ALL = [0, 1, 2, 3]


@pytest.fixture(autouse=True)
def _megatron():
    require(MEGATRON)


def job(route, refusal="", **options):
    return Fixture("gathers", "", partial(gathered, route=route, **options), tolerance=TOLERANCE, refusal=refusal)


def aligned(model):
    """As the interleaved schedule does with `align_param_gather`."""
    return lambda *inputs: (model.start_param_sync(), model(*inputs))[1]


def by_turns(step, rank):
    return [[0, 3], ALL, [3, 1]][(step + rank) % 3]


@pytest.mark.parametrize(
    "fixture",
    [
        pytest.param(job(lambda step, rank: [0, 3] if step == 0 else ALL), id="all skip in the first step"),
        pytest.param(job(lambda step, rank: ALL[:: -1 if rank else 1]), id="one rank reverses"),
        pytest.param(job(by_turns, caller=lambda model: model.module), id="the script calls the inner module"),
        pytest.param(job(by_turns, caller=aligned, align_param_gather=True), id="aligned"),
    ],
)
def test_matches_one_process(fixture):
    assert_right(MEGATRON, fixture)


def test_a_module_that_runs_first_and_is_registered_last_keeps_every_bit():
    assert_proves(MEGATRON, job(lambda step, rank: [3, 0, 1, 2]))


def test_each_gather_is_launched_one_module_ahead_from_the_second_step():
    def work(device):
        launched = []

        def counting(model):
            def count(*_):
                launched.append(sum(group.param_gather_dispatched for group in model.bucket_groups))

            for layer in model.module:
                layer.register_forward_hook(count)
            return model

        gathered(device, lambda step, rank: [3, 0, 1, 2], counting)
        return launched[4:]

    assert on_ranks(MEGATRON, work, 2) == [[2, 3, 4, 4] * 2] * 2


def test_a_weight_that_is_read_without_its_module_is_refused():
    """Stock asserts a step later. With the assertion gone, the job would read a weight that is being gathered."""

    def bypassing(model):
        return lambda route, x: jobs.loss(torch.nn.functional.linear(x, model.module[2].weight)) + model(route, x)

    fixture = job(lambda step, rank: [0, 1, 3], "no module of its bucket was called", caller=bypassing)
    assert assert_right(MEGATRON, fixture).result == "refused"


def test_gradients_that_are_cleared_by_hand():
    """Up to 0.15 stock asserts without zero_grad_buffer."""

    def by_hand(model):
        model.zero_grad_buffer = lambda: [buffer.grad_data.zero_() for buffer in model.buffers]
        return model

    assert_right(MEGATRON, job(lambda step, rank: ALL, caller=by_hand))
