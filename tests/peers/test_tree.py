"""The tree of sockets over which all ranks hear one another."""

import socket

import pytest
import torch.distributed as dist

from ds_gradfix.peers import routes, tree
from ds_gradfix.verify.ranks import run_ranks


def keep_waiting():
    pass


def test_texts_cross_several_levels(monkeypatch):
    def work():
        ours, _ = tree.connect("test")
        rank = dist.get_rank()
        long = str(rank % 2) * 1_000_000
        lengths = [len(text) for text in ours.exchange(long, keep_waiting)]
        return ours.exchange("same", keep_waiting), ours.exchange(f"line\n{rank // 3}", keep_waiting), lengths

    monkeypatch.setattr(tree, "FAN_OUT", 2)
    assert run_ranks(work, 4) == [(None, ["line\n0"] * 3 + ["line\n1"], [1_000_000] * 4)] * 4


def test_a_rank_that_leaves_ends_the_others_wait():
    def work():
        ours, _ = tree.connect("test")
        if dist.get_rank() == 1:
            return ours.close()
        with pytest.raises(ConnectionError):
            ours.exchange("anyone?", keep_waiting)

    run_ranks(work, 2)


def test_a_stray_connection_is_not_taken_for_a_rank(monkeypatch):
    def listen_and_be_called(address, listen=routes.listen):
        server = listen(address)
        with socket.create_connection(server.getsockname()[:2]) as stray:
            stray.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return server

    monkeypatch.setattr(routes, "listen", listen_and_be_called)
    texts = run_ranks(lambda: tree.connect("test")[0].exchange(str(dist.get_rank()), keep_waiting), 2)
    assert texts == [["0", "1"]] * 2


def test_all_ranks_learn_that_one_cannot_connect(monkeypatch):
    monkeypatch.setattr(tree, "_call", lambda place, call=tree._call: None if dist.get_rank() == 2 else call(place))
    assert run_ranks(lambda: tree.connect("test")[0], 3) == [None] * 3
