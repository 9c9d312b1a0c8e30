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
_READ_ONLY_TREES = "/.ds_gradfix-read-only"
_MOST_MOUNTED_ENTRIES = 200  # of a folder that no overlay can cover. Each mount takes about a millisecond.
_MOST_COPIED_BYTES = 32 << 20  # in all, of the files that no overlay can cover


class Mirror:
    """Needs a mount namespace of its own. Raises `OSError` if the folder `layer` cannot hold an overlay's changes.

    `wanted` are paths that the job is likely to use.
    """

    def __init__(self, layer: str, in_memory: bool, wanted: Iterable[str]) -> None:
        self._mounts = file_systems()
        self._layer, self._memory, self.root = layer, f"{layer}/memory", f"{layer}/root"
        self._covered = {layer}
        self._numbers, self._bytes_left = itertools.count(), _MOST_COPIED_BYTES
        self._holders_of_mounts = {str(parent) for mount in (*self._mounts, layer) for parent in Path(mount).parents}
        self._wanted_in: dict[str, set[str]] = {}  # the names, by their folder
        for path in map(Path, (*self._mounts, *wanted)):
            for folder, name in zip(path.parents, reversed(path.parts)):
                self._wanted_in.setdefault(str(folder), set()).add(name)
        if in_memory:
            linux.mount_memory(layer)
        os.mkdir(self.root)
        os.mkdir(self._memory)
        linux.mount_memory(self._memory)
        self.as_root = linux.is_real_root(layer)
        self._try_an_overlay()

    def cover_everything(self, places: Iterable[str]) -> None:
        """`places` get a mount of their own, as mount points do. They must be wanted, and lead through no link."""
        known = sorted({"/", *self._mounts, *places})  # parents first
        shared_memory = os.path.realpath("/dev/shm")
        elsewhere = (*KERNEL_FOLDERS, shared_memory)
        self._covered.update(elsewhere)
        for place in known:
            if not any(is_within(place, folder) for folder in elsewhere):
                self._cover(place)
        for folder in KERNEL_FOLDERS:
            self.share(folder, folder)
        if os.path.isdir(shared_memory):  # not shared like the rest of /dev, since people keep data there
            self._rebuild(shared_memory, self._memory)
            for place in known:
                if is_within(place, shared_memory):
                    self._cover(place)
        if os.path.isdir(self.root + self._layer):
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
        try:
            self._overlay(place, place, room)
        except OSError:
            if place in self._holders_of_mounts:  # an overlay would reveal what they hide, which only root may do
                self._rebuild(place, room)
            else:
                linux.bind_read_only(place, self.root + place)

    def _cover_file(self, place: str, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode) and status.st_size <= self._bytes_left // 8 and os.access(place, os.W_OK):
            with contextlib.suppress(OSError):
                shutil.copy2(place, self.root + place)
                self._bytes_left -= status.st_size
                return
        linux.bind_read_only(place, self.root + place)  # sockets, pipes and devices work all the same

    def _overlay(self, lower: str, place: str, room: str) -> None:
        upper, work = self._folder_like(place, room), self._new_folder(room)
        linux.mount_overlay(lower, upper, work, self.root + place, self.as_root)

    def _rebuild(self, place: str, room: str) -> None:
        """Entry by entry. In a crowded folder, all but the wanted entries become links to a read-only copy."""
        wanted = self._wanted_in.get(place, set())
        names = set(os.listdir(place)) if os.access(place, os.R_OK) else wanted  # /home can often only be entered
        mounted = names if len(names) <= _MOST_MOUNTED_ENTRIES else names & wanted
        skeleton = self._folder_like(place, self._memory)
        read_only = f"{_READ_ONLY_TREES}/{next(self._numbers)}"
        for name in names - mounted:
            os.symlink(f"{read_only}/{name}", f"{skeleton}/{name}")
        for name in mounted:
            with contextlib.suppress(OSError):
                _make_mount_point(os.path.join(place, name), f"{skeleton}/{name}")
        if room == self._memory:  # glibc before 2.34 accepts no overlay as /dev/shm
            linux.bind(skeleton, self.root + place)
        else:
            self._overlay(skeleton, place, room)
        if names != mounted:
            os.makedirs(self.root + read_only)
            linux.bind_tree_read_only(place, self.root + read_only)
        for entry in (os.path.join(place, name) for name in mounted):
            if os.access(entry, os.X_OK) or not os.path.isdir(entry):
                self._cover(entry)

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


def _make_mount_point(entry: str, path: str) -> None:
    """A folder gets no permissions, in case nothing can be mounted on it. A link is copied, and needs no mount."""
    mode = os.lstat(entry).st_mode
    if stat.S_ISLNK(mode):
        os.symlink(os.readlink(entry), path)
    elif stat.S_ISDIR(mode):
        os.mkdir(path, 0)
    else:
        os.mknod(path, stat.S_IFREG)
