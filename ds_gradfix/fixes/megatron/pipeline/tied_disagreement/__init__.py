"""Stop with an error on every stage when the copies of a tied embedding are not treated alike."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from ... import seams
from ...distributed import expect_distributed_package

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    expect_distributed_package()
    seams.SUM_TIED.expect(starts_with=["model", "config"])


PATCH = Patch(
    id="megatron-tied-disagreement",
    fault="a tied embedding that is frozen on one pipeline stage only hangs the job",
    configs=(
        {"pipeline_stages": (2, 3), "tied_embedding": (True,)},
        {"pipeline_stages": (2, 3), "multi_token": (True,)},
    ),
    only_if="the embedding is tied across pipeline stages, and only one of its copies is frozen",
    probe=_probe,
    protocol=3,
    handlers=(Handler(seams.SUM_TIED, _handlers.compare_copies),),
)
