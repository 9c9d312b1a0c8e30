"""Let `P2POp` and `batch_isend_irecv` take an `isend` or `irecv` that a profiler has wrapped."""

from __future__ import annotations

from ....registry import Handler, NotNeeded, Patch, lazy_module
from .. import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        raise NotNeeded("this build of torch has no torch.distributed")
    seams.CHECK_OP.expect(takes=["op"], uses=["isend", "irecv"])
    seams.CHECK_BATCH.expect(takes=["p2p_op_list"])


def _describes_itself() -> bool:
    return "__repr__" in vars(seams.DESCRIBE_OP.owner())


PATCH = Patch(
    id="torch-p2p-wrapped-ops",
    fault="P2POp rejects isend and irecv once a profiler has wrapped them",
    only_if="a profiler or tracer wraps torch.distributed.isend or irecv",
    probe=_probe,
    handlers=(
        Handler(seams.CHECK_OP, _handlers.accept_wrapped),
        Handler(seams.CHECK_BATCH, _handlers.relay_wrapped),
        Handler(seams.DESCRIBE_OP, _handlers.describe, needed=_describes_itself),
    ),
)
