"""Make a shard that was built with `distributed=True` trainable."""

from __future__ import annotations

import importlib

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    from ...registry.shape import expect
    from . import _collectives, _peers, _shards

    communications = importlib.import_module("tensor_parallel.communications")
    shard = importlib.import_module("tensor_parallel.shard")
    # A collective that calls some autograd function's `apply` has a backward of its own, with unknown conventions.
    expect(communications.DistributedAllReduce, "__call__", uses=["all_reduce"], lacks=["apply"], takes=["x"])
    expect(communications.DistributedAllGather, "__call__", uses=["all_gather", "dim"], lacks=["apply"], takes=["x"])
    expect(shard, "make_shard", uses=["process_state_"], takes=["module", "config", "rank", "world_size"])
    edits.wrap(shard, "make_shard", _shards.make_trainable_shard)
    for collective in (communications.DistributedAllReduce, communications.DistributedAllGather):
        edits.wrap(collective, "__call__", _collectives.refuse_to_cut_the_graph)
    _peers.post_early(edits)


PATCH = Patch(
    id="tensor-parallel-gradients",
    fault="with distributed=True the collectives have no backward, so gradients are missing or wrong",
    affected="",
    install=install,
    silent=True,
    changes_numbers="layers of a distributed shard that got no gradient, or a partial one, now get the whole of it",
    upstream=("https://github.com/BlackSamorez/tensor_parallel/issues/115",),
    only_if="the model is trained with distributed=True, the default once torch.distributed is initialised",
)
