"""A throwaway view of the file system, for a command and all that it starts. Knows nothing of training.

The command gets a mount namespace in which every file system is an overlay. Its changes go to one folder, the layer,
which a process outside the namespace deletes afterwards.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

from ..errors import GradfixError
from . import places

_NOT_ENTERED = 126  # the exit code of a command that could not be started


class NoView(GradfixError):
    """This system allows no throwaway view."""


class Room(NamedTuple):
    """Where layers are kept."""

    folder: str
    in_memory: bool = False

    def __str__(self) -> str:
        return "memory" if self.in_memory else self.folder


class View:
    """Raises `NoView`. The paths in `command` tell where it is likely to write."""

    def __init__(self, command: Sequence[str]) -> None:
        if sys.platform != "linux":
            raise NoView("it needs Linux")
        self._caches, self._likely = places.download_caches(command), places.likely_paths(command)
        self._starts, self._sockets = places.overlay_starts(self._likely), places.sockets()
        self.room = self._find_room()

    @contextlib.contextmanager
    def fresh(self, shared: Mapping[str, str], added: Mapping[str, str]) -> Iterator[Callable[[], None]]:
        """Gives a `preexec_fn` that enters a new view. End all processes in the view before the block ends.

        `shared` has real folders, by their paths in the view. `added` has the texts of files that only the view holds.
        """
        with _layer(self.room) as layer, _existing(self._caches) as caches:
            yield functools.partial(self._enter, self.room, layer, {**dict(zip(caches, caches)), **shared}, added)

    def causes_of_errors(self) -> dict[int, str]:
        """What the view may have to do with a file error of the job's, by its number."""
        foreign = (
            "without root's rights, the view cannot change a file or folder of another owner or group, nor anything "
            "beneath one. If the folder is yours, name it in any variable. For a group's, run `newgrp` first"
        )
        return {
            errno.ENOSPC: f"the view keeps what the job writes in {self.room}. Set TMPDIR to a larger local disk",
            errno.EROFS: "the view is read-only wherever the kernel allows no overlay, as beside a mount point",
            errno.EBUSY: "the view cannot move or remove a cache, or a folder at which an overlay starts",
            errno.EXDEV: "the view cannot rename across its mounts, nor without root's rights a folder that was there",
            errno.EOVERFLOW: foreign,
            **({errno.EACCES: foreign} if os.geteuid() else {}),
        }

    def _find_room(self) -> Room:
        """Only the kernel knows which file systems can hold a layer: NFS and a container's own root cannot."""
        mounts, folders = places.file_systems(), places.everyday_folders()
        on_disk = [Room(each) for each in folders if not places.is_in_memory(each, mounts)]
        for room in (*on_disk, Room(folders[0], in_memory=True)):
            try:
                with _layer(room) as layer:
                    enter = functools.partial(self._enter, room, layer, {}, {})
                    subprocess.run([sys.executable, "-ISc", ""], preexec_fn=enter, capture_output=True, check=True)
                return room
            except subprocess.CalledProcessError as error:
                reason = error.stderr.decode(errors="replace").strip()
            except OSError as error:
                reason = str(error)
        raise NoView(reason)

    def _enter(self, room: Room, layer: str, shared: Mapping[str, str], added: Mapping[str, str]) -> None:
        """On any failure the process ends, so the command never runs outside the view."""
        try:
            from . import linux
            from .mirror import Mirror

            here = os.getcwd()
            linux.detach_mounts()
            wanted = [*self._likely, *self._starts, *self._sockets, *shared, *added]
            mirror = Mirror(layer, room.in_memory, wanted)
            starts = [] if mirror.as_root else [*self._starts, *map(os.path.dirname, added)]
            mirror.cover_everything([*starts, *self._sockets])
            for path, text in added.items():
                Path(mirror.root + path).write_text(text)
            for seen_as, folder in shared.items():
                mirror.share(folder, seen_as)
            linux.change_root(mirror.root)
            os.chdir(here)
        except Exception as error:
            os.write(2, os.fsencode(f"{error}\n"))
            os._exit(_NOT_ENTERED)


@contextlib.contextmanager
def _layer(room: Room) -> Iterator[str]:
    """Not a `TemporaryDirectory`, which in some Pythons changes the mode of a link's target as it cleans up."""
    layer = tempfile.mkdtemp(prefix=".ds_gradfix-layer-", dir=room.folder)
    try:
        yield layer
    finally:
        for parent, names, _ in os.walk(layer):
            for folder in (os.path.join(parent, name) for name in names):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
        shutil.rmtree(layer)


@contextlib.contextmanager
def _existing(folders: Sequence[str]) -> Iterator[list[str]]:
    """Gives the `folders` that exist or can be made. Those that it made are removed afterwards if still empty."""
    made: list[Path] = []
    for folder in map(Path, folders):
        with contextlib.suppress(OSError):
            for missing in [each for each in (*reversed(folder.parents), folder) if not each.exists()]:
                missing.mkdir()
                made.append(missing)
    try:
        yield [folder for folder in folders if os.path.isdir(folder)]
    finally:
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                folder.rmdir()
