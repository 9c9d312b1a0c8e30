"""Weigh a release's number against its code."""

from __future__ import annotations

from .patch import Framework, Patch
from .recognise import Code, Recognition, recognise
from .releases import installed_version, is_past, is_published, is_too_old, may_hold, why_unaffected, why_untested


def recognition_by_number(framework: Framework, patch: Patch) -> Recognition | None:
    reason = why_unaffected(framework, patch)
    return Recognition(Code.FIXED, reason) if reason else None


def recognition_by_code(framework: Framework, patch: Patch) -> Recognition:
    """For an imported framework. A number clears a published release, but a checkout can carry any."""
    version = installed_version(framework)
    release = f"{framework.name} {version or '(release unknown)'}"
    by_number = recognition_by_number(framework, patch)
    if by_number is not None and (not is_past(patch, version) or is_published(framework)):
        return by_number
    recognition = recognise(patch)
    if recognition.code is not Code.FAULTY:
        # A checkout takes the number of the release to come, so a number beyond that of the fix is proof enough.
        return by_number if by_number is not None and may_hold(f">{patch.fixed_in}", version) else recognition
    if by_number is not None:
        return recognition._replace(reason=f"{release} is built from source, and still has the faulty code")
    if why_untested(framework, version):
        reason = f"{release} is untested, but the faulty code was recognised"
        return recognition._replace(reason=reason, is_too_old=is_too_old(framework, version))
    return recognition._replace(reason=f"{release} is affected")
