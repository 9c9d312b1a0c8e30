"""What a patch is, and how it is recognised, combined with others, installed and undone. Knows no framework."""

from .edits import Edits
from .events import Event, event
from .lazy import lazy_module
from .patch import Framework, Patch, Shared
from .plan import Selection
from .records import Field
from .registry import Registry
from .seam import Handler, Original, Seam
from .states import Conflict, NotNeeded, PatchStatus, State, Unrecognised
from .target import Target

__all__ = [
    "Conflict",
    "Edits",
    "Event",
    "Field",
    "Framework",
    "Handler",
    "NotNeeded",
    "Original",
    "Patch",
    "PatchStatus",
    "Registry",
    "Seam",
    "Selection",
    "Shared",
    "State",
    "Target",
    "Unrecognised",
    "event",
    "lazy_module",
]
