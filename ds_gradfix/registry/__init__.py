"""What a patch is, and how it is gated, installed and undone. Knows no framework."""

from .edits import Edits
from .patch import Conflict, Framework, NotNeeded, Patch, PatchStatus, State, Unrecognised
from .registry import Registry, Selection

__all__ = [
    "Conflict",
    "Edits",
    "Framework",
    "NotNeeded",
    "Patch",
    "PatchStatus",
    "Registry",
    "Selection",
    "State",
    "Unrecognised",
]
