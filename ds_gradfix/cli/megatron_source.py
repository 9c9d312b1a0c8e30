"""Find the Megatron-Core that a script would import, without importing it."""

from __future__ import annotations

import importlib.machinery
import re
import sys
from pathlib import Path
from typing import NamedTuple

UNKNOWN_RELEASE = "(release unknown)"


class MegatronSource(NamedTuple):
    folder: Path  # the `megatron` package
    version: str | None  # None if that package has no `core`, as gpt-neox's has not
    is_checkout: bool


def megatron_for(script: Path | None) -> MegatronSource | None:
    """Python searches the script's folder first, and so a checkout beside it hides what pip has installed."""
    first = Path.cwd() if script is None else script.resolve().parent
    # The first entry of our own path is there for the way that this process was started.
    others = sys.path if getattr(sys.flags, "safe_path", False) else sys.path[1:]
    spec = importlib.machinery.PathFinder.find_spec("megatron", [str(first), *others])
    spec = spec or _through_import_hooks()
    folders = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    if not folders:
        return None
    folder = next((folder for folder in folders if (folder / "core" / "__init__.py").is_file()), folders[0])
    return MegatronSource(folder, _version_in(folder / "core"), not any(folder.parent.glob("megatron_core-*/RECORD")))


def _through_import_hooks() -> importlib.machinery.ModuleSpec | None:
    """An editable install is found by an import hook, and not on `sys.path`."""
    hooks = [finder for finder in sys.meta_path if finder is not importlib.machinery.PathFinder]
    return next(filter(None, (hook.find_spec("megatron", None) for hook in hooks if hasattr(hook, "find_spec"))), None)


def _version_in(core: Path) -> str | None:
    try:
        text = (core / "package_info.py").read_text(errors="replace")
    except OSError:
        return UNKNOWN_RELEASE if core.is_dir() else None
    numbers = dict(re.findall(r"^(MAJOR|MINOR|PATCH) *= *(\d+)", text, re.M))
    return "{MAJOR}.{MINOR}.{PATCH}".format(**numbers) if len(numbers) == 3 else UNKNOWN_RELEASE
