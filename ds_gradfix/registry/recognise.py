"""Judge the installed code: it has a patch's fault, it holds the fix, or it is unknown."""

from __future__ import annotations

import enum
from typing import NamedTuple

from .events import Listener
from .lazy import loaded
from .patch import Patch, Shared
from .seam import Handler
from .states import Conflict, Declined, NotNeeded, Unrecognised


class Code(enum.Enum):
    FAULTY = "faulty"
    FIXED = "fixed"
    UNKNOWN = "unknown"


class Recognition(NamedTuple):
    code: Code
    reason: str = ""
    is_conflict: bool = False  # it is unknown because another package has replaced it
    is_too_old: bool = False  # the patch has not been shown on so old a release


def recognition_from(error: Exception) -> Recognition:
    if not isinstance(error, Declined):
        return Recognition(Code.UNKNOWN, f"examining it raised {type(error).__name__}: {error}")
    code = Code.FIXED if isinstance(error, NotNeeded) else Code.UNKNOWN
    return Recognition(code, str(error), isinstance(error, Conflict))


def recognise(patch: Patch) -> Recognition:
    """Changes nothing. Faulty also means that all of the patch's handlers can be put in place."""
    try:
        for part in patch.parts:
            if part.probe is not None:
                part.probe()
            handlers_for_this_release(part)
        listeners_for_this_release(patch)
    except Exception as error:
        return recognition_from(error)
    return Recognition(Code.FAULTY)


def handlers_for_this_release(part: Patch | Shared) -> list[Handler]:
    """With their functions loaded. Raises `Unrecognised` if a seam that is not optional is missing."""
    found = []
    for handler in part.handlers:
        seam = handler.seam
        if (seam.optional and not seam.exists()) or (handler.needed is not None and not handler.needed()):
            continue
        if not seam.exists():
            raise Unrecognised(f"{seam.path} does not exist")
        found.append(handler._replace(function=loaded(handler.function)))
    return found


def listeners_for_this_release(patch: Patch) -> list[Listener]:
    needed = (each for each in patch.listeners if each.needed is None or each.needed())
    return [each._replace(function=loaded(each.function)) for each in needed]
