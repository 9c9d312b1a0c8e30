"""Connections between the ranks' hosts: the choice of address, and what happens without one. All on the loopback.

Stand-ins take the place of networks that do not work.
"""

import logging.handlers
import os
import socket
import time
import types

import psutil
import pytest
import torch
import torch.distributed as dist
from support import require

from ds_gradfix.errors import PeerError
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.peers import agreement, gloo, routes, tree
from ds_gradfix.peers.agreement import Agreement
from ds_gradfix.peers.hosts import host_group
from ds_gradfix.verify.fixture import fixtures_of
from ds_gradfix.verify.ranks import run_ranks
from ds_gradfix.verify.trial import run_fixture


def raising(error):
    def stand_in(*args, **kwargs):
        raise error

    return stand_in


def no_such_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"


def packets_are_dropped():
    routes.knock = raising(socket.timeout("timed out"))


def nothing_listens():
    def listen(address, real=routes.listen):
        closed = real(address)
        closed.shutdown(socket.SHUT_RDWR)  # keeps the port, so that it cannot be anybody else's
        return closed

    routes.listen = listen


def gloo_does_not_start():
    gloo._group = raising(RuntimeError("connectFullMesh failed"))


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        (lambda: None, None),
        (no_such_interface, None),
        (packets_are_dropped, "rank 1 to rank 2 at 127.0.0.1: timed out"),
        (nothing_listens, "rank 0 to rank 1 at 127.0.0.1"),
        (gloo_does_not_start, "rank 1: connectFullMesh failed"),
    ],
)
def test_one_ranks_trouble_gives_all_the_same_channel_and_answers(trouble, said):
    def work():
        rank, log = dist.get_rank(), logging.handlers.BufferingHandler(100)
        logging.getLogger("ds_gradfix").addHandler(log)
        if trouble is gloo_does_not_start:
            os.environ["DS_GRADFIX_TIMEOUT"] = "1"
        if rank == 1:
            trouble()
        connection = gloo.connect("test", [0, 1, 2])
        hosts = host_group("test", None, torch.device("cpu"))
        answers = hosts.least([rank, -rank]), hosts.gather([rank])
        return len(connection.groups), answers, [each.getMessage() for each in log.buffer]

    groups, answers, logs = zip(*run_ranks(work, 3, idle_limit=None))
    assert answers == (([0, -2], [[0], [1], [2]]),) * 3
    assert groups == (0 if said else 1,) * 3
    lines = [line for log in logs for line in log if "GLOO_SOCKET_IFNAME" in line]
    assert [said in line for line in lines] == ([True] if said else [])


def test_the_route_to_the_master_is_used_and_the_master_learns_it_from_a_peer():
    """127.0.0.2 and 127.0.0.3 stand for two nodes' network addresses."""

    def work():
        rank, bound, listen = dist.get_rank(), [], routes.listen
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ["MASTER_ADDR"] = "master"
        routes.address_towards = [{"master": "127.0.1.1", "127.0.0.3": "127.0.0.2"}, {"master": "127.0.0.3"}][rank].get
        routes.leaves_this_host = lambda address: address != "127.0.1.1"
        routes.listen = lambda address: bound.append(address) or listen(address)
        connection = gloo.connect("test", [0, 1])
        return len(connection.groups), bound

    assert run_ranks(work, 2) == [(1, ["127.0.0.2"]), (1, ["127.0.0.3"])]


def test_the_master_is_found_without_its_variable(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert routes.master_host(types.SimpleNamespace(underlying_store=types.SimpleNamespace(host="a"))) == "a"
    assert routes.address_towards(routes.master_host(object())) == ""
    assert routes.address_towards("127.0.0.1") == routes.address_of_interface("lo") == "127.0.0.1"


def test_an_interface_that_has_only_ipv6(monkeypatch):
    held = [types.SimpleNamespace(family=socket.AF_INET6, address=each) for each in ("fe80::1%ib0", "fd00::2")]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"ib0": held})
    assert routes.address_of_interface("ib0") == "fd00::2"


def test_an_interface_without_an_address_leaves_the_route_to_the_master(monkeypatch):
    monkeypatch.setattr(psutil, "net_if_addrs", dict)
    assert run_ranks(lambda: tree.connect("test")[0] is not None, 2) == [True, True]


def test_no_rank_goes_on_while_a_peer_still_makes_its_groups():
    """It could close its own, and so break the peer's connection."""

    def work():
        store, make = dist.distributed_c10d._get_default_store(), gloo._group

        def make_slowly(*args):
            group = make(*args)
            time.sleep(0.1 * dist.get_rank())
            store.add("made", 1)
            return group

        gloo._group = make_slowly
        gloo.connect("test", [0, 1]).close()
        return store.add("made", 0)

    assert run_ranks(work, 2) == [4, 4]  # each makes one on trial, and one to keep


def test_a_pipeline_connects_while_the_other_ranks_do_nothing():
    def work():
        dist.new_group = raising(AssertionError("every rank of the job would have to join"))
        connection = gloo.connect("test", [2, 0], count=2) if dist.get_rank() != 1 else None
        return connection and len(connection.groups)

    assert run_ranks(work, 3) == [2, None, 2]


@pytest.mark.parametrize(
    ("last", "message"), [(None, "rank 1023 did not confirm"), ("other", r"unlike rank 1023 \(other\)")]
)
def test_a_failure_among_1024_ranks_takes_few_requests(monkeypatch, last, message):
    """One process posts for all, to a real store."""
    store, requests = dist.HashStore(), []

    class Counting:
        def __getattr__(self, name):
            requests.append(name)
            return getattr(store, name)

    monkeypatch.setenv("DS_GRADFIX_TIMEOUT", "1e-9")
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", Counting)
    monkeypatch.setattr(agreement, "_topics", dict)
    for rank in reversed(range(1024 if last else 1023)):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        ours = Agreement("patch", last if rank == 1023 else "same", range(1024))
    requests.clear()
    with pytest.raises(PeerError, match=message):
        ours.check()
    assert len(requests) < 32


def test_a_pipeline_without_gloo_keeps_every_bit(monkeypatch):
    require(DEEPSPEED)
    fixture = next(each for each in fixtures_of(DEEPSPEED) if each.name == "pipeline_rotary")
    usual = run_fixture(DEEPSPEED, fixture)
    monkeypatch.setattr(routes, "knock", raising(socket.timeout("timed out")))
    monkeypatch.setattr(gloo, "_group", raising(AssertionError("gloo was used")))
    without = run_fixture(DEEPSPEED, fixture)
    assert (without.result, without.digests) == ("ok", usual.digests), without.output
