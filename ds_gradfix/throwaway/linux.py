"""The system calls for namespaces and mounts, which Python's own library lacks."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from pathlib import Path

from ..errors import GradfixError

_NEW_MOUNT_NAMESPACE, _NEW_USER_NAMESPACE = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x2000, 0x4000, 0x40000
_LOCKED_FLAGS = 0x2 | 0x4 | 0x8  # nosuid, nodev and noexec, which a remount in a user namespace has to repeat
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
_libc = ctypes.CDLL(None, use_errno=True)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    if _libc.mount(*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode()):
        raise OSError(ctypes.get_errno(), f"cannot mount {source}: {os.strerror(ctypes.get_errno())}")


def detach_mounts() -> None:
    """From now on this process has mounts of its own. Without the right to mount, it gets a user namespace too."""
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_MOUNT_NAMESPACE):
        if _libc.unshare(_NEW_MOUNT_NAMESPACE | _NEW_USER_NAMESPACE):
            number = ctypes.get_errno()
            reason = "user.max_user_namespaces or a limit like it" if number == errno.ENOSPC else os.strerror(number)
            raise GradfixError(f"it refuses a new namespace ({reason})")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _mount("/", "/", flags=_RECURSIVE | _PRIVATE)


def is_real_root(own_folder: str) -> bool:
    """Only root outside any user namespace may set the attributes that an overlay needs to rename folders."""
    try:
        os.setxattr(own_folder, "trusted.ds_gradfix", b"")
    except OSError:
        return False
    return True


def mount_overlay(lower: str, upper: str, work: str, target: str, as_root: bool) -> None:
    """`volatile` spares a flush of the whole disk at the end. Descriptors stand for paths, which may hold commas."""
    layers = {"lowerdir": lower, "upperdir": upper, "workdir": work}
    descriptors = {name: os.open(path, os.O_PATH) for name, path in layers.items()}
    options = [f"{name}=/proc/self/fd/{descriptor}" for name, descriptor in descriptors.items()]
    options += ["volatile", "index=off", "redirect_dir=on,metacopy=on" if as_root else "userxattr"]
    try:
        _mount("overlay", target, "overlay", options=",".join(options))
    finally:
        for descriptor in descriptors.values():
            os.close(descriptor)


def mount_memory(target: str) -> None:
    _mount("tmpfs", target, "tmpfs", options="mode=700")


def bind(source: str, target: str) -> None:
    """Writable, and with the mounts beneath it."""
    _mount(source, target, flags=_BIND | _RECURSIVE)


def bind_read_only(source: str, target: str) -> None:
    """One mount alone, which needs no `mount_setattr` (Linux 5.12). An `OSError` means that nothing was mounted."""
    locked = os.statvfs(source).f_flag & _LOCKED_FLAGS
    _mount(source, target, flags=_BIND)
    try:
        _mount(source, target, flags=_BIND | _REMOUNT | _READ_ONLY | locked)
    except OSError as error:
        raise GradfixError(f"cannot make {source} read-only: {os.strerror(error.errno or 0)}") from None


def bind_tree_read_only(source: str, target: str) -> None:
    """With the mounts beneath it. An `OSError` means that nothing was mounted."""
    bind(source, target)
    attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)  # those to set come first
    number, here, recursive, size = map(ctypes.c_long, (_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, len(attributes)))
    if _libc.syscall(number, here, os.fsencode(target), recursive, attributes, size):
        raise GradfixError(f"cannot make {source} read-only: {os.strerror(ctypes.get_errno())}")


def change_root(root: str) -> None:
    """After a bare `chroot`, the kernel would refuse the namespaces of containers that the job starts."""
    os.chdir(root)
    _mount(".", "/", flags=_MOVE)
    os.chroot(".")
