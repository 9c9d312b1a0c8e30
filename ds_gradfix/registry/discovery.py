"""Find a framework's patches. There is no list to edit."""

from __future__ import annotations

import importlib
from typing import Iterator

from .patch import Framework, Patch


def _patches_under(package_name: str) -> Iterator[Patch]:
    """A package that defines `PATCH` or `SHARED` is not entered, since its modules may import the framework."""
    import pkgutil

    for _, name, is_package in pkgutil.iter_modules(importlib.import_module(package_name).__path__):
        if not name.startswith("_"):
            module = importlib.import_module(f"{package_name}.{name}")
            if hasattr(module, "PATCH"):
                yield module.PATCH
            elif is_package and not hasattr(module, "SHARED"):
                yield from _patches_under(module.__name__)


def discover(framework: Framework) -> list[Patch]:
    """By id, except that each comes after those that it requires. All share what their package lists as `COMMON`."""
    common = getattr(importlib.import_module(framework.patches), "COMMON", ())
    by_id = {patch.id: patch for patch in _patches_under(framework.patches)}
    ordered: dict[str, Patch] = {}

    def add(patch: Patch) -> None:
        for required in patch.requires:
            add(by_id[required])
        ordered.setdefault(patch.id, patch._replace(shares=(*patch.shares, *common)))

    for patch_id in sorted(by_id):
        add(by_id[patch_id])
    return list(ordered.values())
