"""Stop with an error on every stage when the copies of a tied embedding are not treated alike."""

from __future__ import annotations

from ...registry import Edits, Patch

PATCH_ID = "megatron-tied-disagreement"


def install(edits: Edits) -> None:
    from ._tied_weight import TiedCheck

    TiedCheck(PATCH_ID).install(edits)


PATCH = Patch(
    id=PATCH_ID,
    fault="a tied embedding that is frozen on one pipeline stage only hangs the job",
    affected="",
    install=install,
    only_if="the embedding is tied across pipeline stages, and only one of its copies is frozen",
)
