"""Mount a copy of the whole file tree, whose changes go to a layer. Runs in the job's process, before its command.

The copy starts empty. A real file enters it beneath an overlay, as a copy or read-only, so a step that fails can cost
the job a file, but cannot let a write through. Only `KERNEL_FOLDERS` and what the caller shares are the real thing.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
from pathlib import Path
from typing import Iterable

from . import linux
from .places import file_systems, is_in_memory, is_within

KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_MOST_COPIED_BYTES = 32 << 20  # in all, of the files that no overlay can cover


class Mirror:
    """Needs a mount namespace of its own. Raises `OSError` if the folder `layer` cannot hold an overlay's changes."""

    def __init__(self, layer: str, in_memory: bool) -> None:
        self._mounts = file_systems()
        self._layer, self._memory, self.root = layer, f"{layer}/memory", f"{layer}/root"
        self._covered = {layer}
        self._numbers, self._bytes_left = itertools.count(), _MOST_COPIED_BYTES
        self._holders_of_mounts = {str(parent) for mount in (*self._mounts, layer) for parent in Path(mount).parents}
        self._known: list[str] = []
        if in_memory:
            linux.mount_memory(layer)
        os.mkdir(self.root)
        os.mkdir(self._memory)
        linux.mount_memory(self._memory)
        self.as_root = linux.is_real_root(layer)
        self._try_an_overlay()

    def cover_everything(self, places: Iterable[str]) -> None:
        """`places` get a mount of their own, as mount points do. They must not lead through links."""
        self._known = sorted({"/", *self._mounts, *places})  # parents first
        shared_memory = os.path.realpath("/dev/shm")
        elsewhere = (*KERNEL_FOLDERS, shared_memory)
        self._covered.update(elsewhere)
        for place in self._known:
            if not any(is_within(place, folder) for folder in elsewhere):
                self._cover(place)
        for folder in KERNEL_FOLDERS:
            self.share(folder, folder)
        if os.path.isdir(shared_memory):  # which holds people's data too. glibc before 2.34 accepts no overlay there.
            self._rebuild(shared_memory, self._folder_like(shared_memory, self._memory))
            for place in self._known:
                if is_within(place, shared_memory):
                    self._cover(place)
        with contextlib.suppress(FileNotFoundError):
            linux.mount_memory(self.root + self._layer)  # a job that walked into its own layer would meet a loop

    def share(self, folder: str, seen_as: str) -> None:
        """What the job writes there is real."""
        os.makedirs(self.root + seen_as, exist_ok=True)
        linux.bind(folder, self.root + seen_as)

    def _try_an_overlay(self) -> None:
        lower, upper, work, target = (self._new_folder(self._layer) for _ in range(4))
        linux.mount_overlay(lower, upper, work, target, self.as_root)
        Path(target, "file").touch()  # on some file systems the kernel settles for a read-only overlay

    def _cover(self, place: str) -> None:
        if place in self._covered:
            return
        self._covered.add(place)
        with contextlib.suppress(OSError):  # it has vanished, or is not the user's to see
            status = os.lstat(place)
            if stat.S_ISDIR(status.st_mode):
                self._cover_folder(place)
            elif not stat.S_ISLNK(status.st_mode):
                self._cover_file(place, status)

    def _cover_folder(self, place: str) -> None:
        room = self._memory if is_in_memory(place, self._mounts) else self._layer
        changes = self._folder_like(place, room)
        try:
            linux.mount_overlay(place, changes, self._new_folder(room), self.root + place, self.as_root)
        except OSError:
            if place in self._holders_of_mounts:  # an overlay would reveal what they hide, which only root may do
                self._rebuild(place, changes)
            else:
                linux.bind_read_only(place, self.root + place)

    def _rebuild(self, place: str, empty: str) -> None:
        """Entry by entry."""
        linux.bind(empty, self.root + place)
        for name in self._names_in(place):
            entry = os.path.join(place, name)
            with contextlib.suppress(OSError):
                if os.path.islink(entry):
                    os.symlink(os.readlink(entry), self.root + entry)
                elif not os.path.isdir(entry):
                    os.mknod(self.root + entry, 0o600)
                    self._cover(entry)
                elif os.access(entry, os.X_OK):
                    os.mkdir(self.root + entry)
                    self._cover(entry)
                else:
                    os.mkdir(self.root + entry, 0)

    def _names_in(self, folder: str) -> Iterable[str]:
        if os.access(folder, os.R_OK):
            return os.listdir(folder)
        # As /home often is, it can be entered but not listed.
        beneath = [place for place in self._known if place != folder and is_within(place, folder)]
        return {Path(place).relative_to(folder).parts[0] for place in beneath}

    def _cover_file(self, place: str, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode) and status.st_size <= self._bytes_left // 8 and os.access(place, os.W_OK):
            with contextlib.suppress(OSError):
                shutil.copy2(place, self.root + place)
                self._bytes_left -= status.st_size
                return
        linux.bind_read_only(place, self.root + place)  # sockets, pipes and devices work all the same

    def _new_folder(self, room: str) -> str:
        os.mkdir(folder := f"{room}/{next(self._numbers)}", 0o700)
        return folder

    def _folder_like(self, model: str, room: str) -> str:
        """The top of an overlay shows the owner, mode and times of the folder that holds its changes."""
        folder, status = self._new_folder(room), os.stat(model)
        os.chmod(folder, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
        if self.as_root:
            os.chown(folder, status.st_uid, status.st_gid)
        return folder
