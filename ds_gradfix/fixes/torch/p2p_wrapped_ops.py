"""Let `P2POp` and `batch_isend_irecv` take an `isend` or `irecv` that a profiler has wrapped."""

from __future__ import annotations

import functools

from ...registry import Edits, NotNeeded, Patch


def install(edits: Edits) -> None:
    import torch.distributed as dist

    if not dist.is_available():
        raise NotNeeded("this build of torch has no torch.distributed")
    from ...registry.shape import expect
    from . import _wrapped_ops

    c10d = dist.distributed_c10d
    expect(c10d, "_check_op", takes=["op"], uses=["isend", "irecv"])
    expect(c10d, "_check_p2p_op_list", takes=["p2p_op_list"])
    # Only these two private checks change. torch.compile knows the public names by identity, and nothing aliases the
    # checks, which spares every `import torch` a search through the loaded modules.
    for name, extend in (("_check_op", _wrapped_ops.op_check), ("_check_p2p_op_list", _wrapped_ops.batch_check)):
        check = getattr(c10d, name)
        edits.set(c10d, name, functools.wraps(check)(extend(check)))
    if "__repr__" in vars(dist.P2POp):
        edits.wrap(dist.P2POp, "__repr__", _wrapped_ops.describe)


PATCH = Patch(
    id="torch-p2p-wrapped-ops",
    fault="P2POp rejects isend and irecv once a profiler has wrapped them",
    affected="",
    install=install,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/209",),
    only_if="a profiler or tracer wraps torch.distributed.isend or irecv",
)
