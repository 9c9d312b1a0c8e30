"""Make a shard that was built with `distributed=True` trainable."""

from __future__ import annotations

import importlib

from ....registry import Edits, Handler, Patch, lazy_module
from .. import seams

_collectives, _peers, _shards = (lazy_module(f"{__name__}.{name}") for name in ("collectives", "peers", "shards"))


def _probe() -> None:
    # A collective that calls some autograd function's `apply` has a backward of its own, with unknown conventions.
    seams.ALL_REDUCE.expect(uses=["all_reduce"], lacks=["apply"], takes=["x"])
    seams.ALL_GATHER.expect(uses=["all_gather", "dim"], lacks=["apply"], takes=["x"])
    seams.MAKE_SHARD.expect(uses=["process_state_"], takes=["module", "config", "rank", "world_size"])


def _post_if_started(edits: Edits) -> None:
    importlib.import_module(f"{__name__}.peers").post()


PATCH = Patch(
    id="tensor-parallel-gradients",
    fault="with distributed=True the collectives have no backward, so gradients are missing or wrong",
    silent=True,
    changes_numbers="layers of a distributed shard that got no gradient, or a partial one, now get the whole of it",
    only_if="the model is trained with distributed=True, the default once torch.distributed is initialised",
    probe=_probe,
    protocol=3,
    install=_post_if_started,
    handlers=(
        Handler(seams.START_JOB, _peers.start_and_post),
        Handler(seams.MAKE_SHARD, _shards.make_trainable_shard),
        Handler(seams.ALL_REDUCE, _collectives.refuse_to_cut_the_graph),
        Handler(seams.ALL_GATHER, _collectives.refuse_to_cut_the_graph),
    ),
)
