"""Which release of a framework is present, and whether a range holds it."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from .patch import Framework, Patch


def installed_version(framework: Framework) -> str | None:
    """Never imports the framework. Once it is imported, metadata that describes another copy does not count."""
    declared = getattr(sys.modules.get(framework.module), "__version__", None)
    if isinstance(declared, str):
        return str(declared)
    installed = _distribution(framework.name, _folder_imported_from(framework))
    return None if installed is None else installed.version


def is_published(framework: Framework) -> bool:
    """Whether the imported package is a final release as an index serves it, and not a checkout or a build of one."""
    installed = _distribution(framework.name, _folder_imported_from(framework))
    release = release_of(installed_version(framework))
    return installed is not None and installed.is_from_an_index and installed.version == str(release)


def _folder_imported_from(framework: Framework) -> str | None:
    file = getattr(sys.modules.get(framework.module), "__file__", None)
    return file and str(Path(file).parents[framework.module.count(".") + 1])


class _Distribution(NamedTuple):
    version: str
    is_from_an_index: bool


@functools.lru_cache(maxsize=None)
def _distribution(name: str, folder: str | None) -> _Distribution | None:
    """The one in `folder`, or without that the first on the search path."""
    from importlib import metadata

    found = next(iter(metadata.distributions(name=name, path=[folder] if folder else sys.path)), None)
    if found is None:
        return None
    # A checkout has an egg-info without RECORD, and pip notes any other origin than an index in direct_url.json.
    return _Distribution(found.version, bool(found.read_text("RECORD")) and not found.read_text("direct_url.json"))


@functools.lru_cache(maxsize=None)
def release_of(version: str | None) -> Version | None:
    """Dev, candidate and local versions count as their release. An unbuilt checkout's 0.0.0 says nothing."""
    try:
        release = Version(Version(version or "").base_version)
    except InvalidVersion:
        return None
    return release if any(release.release) else None


@functools.lru_cache(maxsize=None)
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


def is_past(patch: Patch, version: str | None) -> bool:
    """Whether the version comes after the patch's range. A checkout can have such a number and still lack the fix."""
    return bool(patch.fixed_in) and not may_hold(f"<{patch.fixed_in}", version)


def is_too_old(framework: Framework, version: str | None) -> bool:
    return bool(framework.oldest_tested) and not may_hold(f">={framework.oldest_tested}", version)


def why_untested(framework: Framework, version: str | None) -> str:
    """Empty for a release within the tested range."""
    release = release_of(version)
    if release is None:
        return "its number is unknown"
    if release > Version(framework.newest_tested):
        return f"the newest that has been tested is {framework.newest_tested}"
    return f"the oldest that has been tested is {framework.oldest_tested}" if is_too_old(framework, version) else ""
