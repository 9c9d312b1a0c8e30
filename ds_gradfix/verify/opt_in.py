"""Let a fixture prove a patch that is off by default."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable

from ..activation import REGISTRY
from .fixture import Fixture

if TYPE_CHECKING:
    import torch

    from .compare import Row


def enabling_its_patch(fixture: Fixture) -> Fixture:
    """The fixture asks for its patch, as a job's config would. A stock run, or one that disables it, lacks it."""

    def run(device: torch.device) -> Iterable[Row]:
        REGISTRY.select(REGISTRY.selection._replace(enable=REGISTRY.selection.enable | {fixture.proves}))
        return fixture.run(device)

    return fixture._replace(run=run)
