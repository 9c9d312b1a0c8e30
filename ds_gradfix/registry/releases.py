"""Which release of a framework is present, and whether a range holds it."""

from __future__ import annotations

import functools
import sys

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from .patch import Framework, Patch


def installed_version(framework: Framework) -> str | None:
    """Never imports the framework. A loaded module outranks metadata, which can describe another copy."""
    declared = getattr(sys.modules.get(framework.module), "__version__", None)
    if isinstance(declared, str):
        return str(declared)
    return _version_in_metadata(framework.name)


@functools.lru_cache(maxsize=None)
def _version_in_metadata(name: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def release_of(version: str | None) -> Version | None:
    """Dev, candidate and local versions count as their release. An unbuilt checkout's 0.0.0 says nothing."""
    try:
        release = Version(Version(version or "").base_version)
    except InvalidVersion:
        return None
    return release if any(release.release) else None


def may_hold(releases: str, version: str | None) -> bool:
    """Whether the version is in the range. An unknown one may be, so only the code's shape can rule it out."""
    release = release_of(version)
    return release is None or any(release in SpecifierSet(part) for part in releases.split("||"))


def why_unaffected(framework: Framework, patch: Patch) -> str:
    """Empty if, going by version numbers, the installed releases may have the patch's fault."""
    for other, releases in ((framework, patch.affected), *patch.only_with):
        if releases and not may_hold(releases, version := installed_version(other)):
            return f"{other.name} {version} is outside {releases}"
    return ""


def is_untested(framework: Framework, version: str | None) -> bool:
    release = release_of(version)
    return release is None or release > Version(framework.newest_tested)
