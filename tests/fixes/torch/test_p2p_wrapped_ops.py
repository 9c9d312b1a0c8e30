"""`P2POp` and `batch_isend_irecv` under every kind of wrapper, on two real ranks."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from support import state_of

import ds_gradfix
from ds_gradfix.fixes import TORCH
from ds_gradfix.verify.fixtures.torch.wrapped_ops import PATCH_ID, exchange, opaque, wrap_ops
from ds_gradfix.verify.trial import on_ranks

c10d = dist.distributed_c10d


class Recorder:
    def __init__(self, function, calls):
        self.call = opaque(function, calls)

    def __call__(self, *args, **kwargs):
        return self.call(*args, **kwargs)


def with_wraps(function, calls):
    return functools.wraps(function)(opaque(function, calls))


def with_partial(function, calls):
    return functools.partial(opaque(function, calls))


def with_wrapt(function, calls):
    import wrapt

    return wrapt.FunctionWrapper(function, lambda inner, _, args, kwargs: opaque(inner, calls)(*args, **kwargs))


def with_old_signature(function, calls):
    return lambda tensor, peer, group=None, tag=0: opaque(function, calls)(tensor, peer, group, tag)


def delivers(device, send, receive):
    return all(torch.equal(got, wanted) for _, got, wanted in exchange(device, send, receive))


def unwrap(send, receive):
    dist.isend, dist.irecv = c10d.isend, c10d.irecv = send, receive


@pytest.mark.parametrize("wrapper", [opaque, with_wraps, with_partial, with_wrapt, Recorder])
def test_wrapped_anywhere_at_any_time(wrapper):
    if wrapper is with_wrapt:
        pytest.importorskip("wrapt")

    def work(device):
        originals = dist.isend, dist.irecv
        for modules, plugin_first in itertools.product(([dist], [c10d], [dist, c10d]), (True, False)):
            unwrap(*originals)
            if not plugin_first:
                ds_gradfix.apply(disable=[PATCH_ID])
            calls = wrap_ops(wrapper, modules)
            ds_gradfix.apply()
            for module in modules:
                calls.clear()
                assert delivers(device, module.isend, module.irecv)
                assert len(calls) == 2
            calls.clear()
            assert delivers(device, *originals)
            assert len(calls) == 2 * (c10d in modules)
        return True

    assert on_ranks(TORCH, work, 2) == [True, True]


def test_wrappers_that_are_no_longer_outermost():
    def work(device):
        originals = dist.isend, dist.irecv
        calls = wrap_ops(opaque, [dist])
        imported = dist.isend, dist.irecv
        wrap_ops(opaque, [dist])
        results = [delivers(device, *imported), len(calls) == 2]
        unwrap(*originals)
        wrap_ops(with_old_signature, [dist])
        results.append(delivers(device, dist.isend, dist.irecv))
        return all([*results, delivers(device, *map(functools.partial, originals))])

    assert on_ranks(TORCH, work, 2) == [True, True]


def test_requests_can_be_reused_and_keep_their_op_group_and_tag():
    def work(device):
        group, rank = dist.new_group([1, 2]), dist.get_rank()
        if rank == 0:
            return None
        wrap_ops(with_partial, [dist])
        op, tensor = dist.isend if rank == 1 else dist.irecv, torch.tensor([float(rank)])
        request = dist.P2POp(op, tensor, 3 - rank, group, tag=7)
        for _ in range(2):
            for work in dist.batch_isend_irecv([request, request]):
                work.wait()
        return request.op is op, tensor.item(), "P2POp" in repr(request)

    assert on_ranks(TORCH, work, 3) == [None, (True, 1.0, True), (True, 1.0, True)]


@pytest.mark.skipif(torch.__version__ < "2.1", reason="the first torch.compile cannot run P2POp")
@pytest.mark.parametrize("modules", [[], [dist]], ids=["unwrapped", "wrapped"])
def test_inside_a_compiled_function(modules):
    def swap(x, peer):
        received = torch.zeros(2)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, 2 * x, peer), dist.P2POp(dist.irecv, received, peer)]
        ):
            work.wait()
        return received + 1

    def work(device):
        calls, rank = wrap_ops(opaque, modules), dist.get_rank()
        return torch.compile(swap, backend="eager")(torch.ones(2) * rank, 1 - rank).tolist(), len(calls)

    assert on_ranks(TORCH, work, 2) == [([3, 3], 2 * len(modules)), ([1, 1], 2 * len(modules))]


def test_anything_else_is_still_rejected():
    def isend(*args, **kwargs):
        pass

    def work(device):
        original = dist.isend
        dist.isend = lambda *args, **kwargs: isend() or original(*args, **kwargs)
        others = [dist.send, dist.recv, dist.broadcast, functools.partial(dist.send), isend, None, "isend", []]
        for op in others:
            with pytest.raises(ValueError if torch.__version__ >= "2.1" else RuntimeError, match="Invalid ``op``"):
                dist.P2POp(op, torch.zeros(1), 0)
        return len(others)

    assert on_ranks(TORCH, work, 1) == [8]


def test_public_names_are_untouched_and_disabling_restores_the_checks():
    def work(device):
        assert state_of(PATCH_ID).state is ds_gradfix.State.APPLIED
        patched = dict(vars(c10d))
        ds_gradfix.apply(disable=[PATCH_ID])
        return sorted(name for name, value in vars(c10d).items() if patched[name] is not value)

    assert on_ranks(TORCH, work, 1) == [["_check_op", "_check_p2p_op_list"]]
