"""The places in the real file tree that the view treats specially."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

import psutil

_MOST_ENTRIES = 1000  # of the working folder that are looked at, so that its size costs nothing
_MOST_OVERLAY_STARTS = 100


def is_within(path: str, folder: str) -> bool:
    """A folder counts as within itself."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def file_systems() -> dict[str, str]:
    """The type of each, by its mount point."""
    return {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}


def is_in_memory(path: str, mounts: Mapping[str, str]) -> bool:
    nearest = next((str(each) for each in (path, *Path(path).parents) if str(each) in mounts), "")
    return mounts.get(nearest) in ("tmpfs", "ramfs")


def _real(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(os.path.expanduser(path)) for path in paths))


def everyday_folders() -> list[str]:
    """In the order in which they are tried for the layer."""
    return _real([tempfile.gettempdir(), "/var/tmp", "~", "."])


def _paths_in(command: Sequence[str]) -> list[str]:
    """Every word that may be a path, as in `--output_dir out`, `output_dir=out` or a shell line."""
    parts = [part.strip("'\";") for word in command for part in (word, *word.replace("=", " ").split())]
    return _real(part for part in parts if part)


def download_caches(command: Sequence[str]) -> list[str]:
    """The caches of models and datasets, except any folder that holds the user's own work too."""

    def setting(*names: str, default: str) -> str:
        return os.path.expandvars(next(filter(None, map(os.environ.get, names)), default))

    caches = setting("XDG_CACHE_HOME", default="~/.cache")
    hugging_face = setting("HF_HOME", default=f"{caches}/huggingface")
    hub = setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", default=f"{hugging_face}/hub")
    found = [
        hub,
        setting("TRANSFORMERS_CACHE", default=hub),
        setting("HF_DATASETS_CACHE", default=f"{hugging_face}/datasets"),
        setting("TORCH_HOME", default=f"{caches}/torch") + "/hub",
        setting("MODELSCOPE_CACHE", default="~/.cache/modelscope"),
    ]
    # A new path inside a shell line is as likely to be a download's as an output's.
    arguments = _real(word.rpartition("=")[2] for word in command)
    named = [*arguments, *filter(os.path.exists, _paths_in(command))]
    own_work = [*everyday_folders(), *map(os.path.dirname, named)]  # the cache itself may be named, as --cache_dir
    return [cache for cache in _real(found) if not any(is_within(path, cache) for path in own_work)]


def sockets() -> list[str]:
    """The Unix sockets of services such as name lookup or ssh-agent. Nothing can connect to one through an overlay."""
    paths = {str(connection.laddr) for connection in psutil.net_connections("unix")}
    return _real(path for path in paths if path.startswith("/"))


def likely_paths(command: Sequence[str]) -> list[str]:
    """Where a job may want to write, the likeliest first."""
    in_variables = [path for value in os.environ.values() for path in value.split(":") if path.startswith("/")]
    return [*everyday_folders(), *_paths_in(command), *_real(["/tmp", *in_variables])]


def overlay_starts(likely: Sequence[str]) -> list[str]:
    """For an ordinary user: the folders that need an overlay of their own, if the job is to write to these paths.

    Before a change, an overlay copies every folder between its top and the file. In a user namespace it cannot copy one
    of another owner or group, so it has to start at the last such folder.
    """
    owner, starts = (os.geteuid(), os.getegid()), []
    for path in map(Path, [*likely, *_real(_folders_here())]):
        folders = [folder for folder in (path, *path.parents) if os.path.isdir(folder)]
        with contextlib.suppress(OSError, StopIteration):
            if os.access(folders[0], os.W_OK):
                starts.append(next(str(each) for each in folders if (each.stat().st_uid, each.stat().st_gid) != owner))
    return list(dict.fromkeys(starts))[:_MOST_OVERLAY_STARTS]


def _folders_here() -> Iterator[str]:
    """The working folder's subfolders, one of which is often a link to a larger disk."""
    with contextlib.suppress(OSError), os.scandir() as entries:
        yield from (entry.name for entry in itertools.islice(entries, _MOST_ENTRIES) if os.path.isdir(entry))
