"""Compile the native library against the installed torch, once."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
TORCH_RELEASE = "2.13."  # the library and nccl.py reach into parts of torch that change from release to release
BUILD_SECONDS = 900


class Unavailable(Exception):
    """Says why the emulator cannot run here."""


def _torch_folder():
    spec = importlib.util.find_spec("torch")
    if spec is None:
        raise Unavailable("torch is not installed")
    folder, version = Path(spec.origin).parent, importlib.metadata.version("torch")
    if any(folder.glob("lib/libtorch_cuda*")) or any(folder.glob("lib/libtorch_hip*")):
        raise Unavailable(f"it needs a CPU-only build of torch, and {version} has a cuda device of its own")
    if not version.startswith(TORCH_RELEASE):
        raise Unavailable(f"it is written for torch {TORCH_RELEASE}x, and {version} is installed")
    return folder


def library_path():
    """Builds the library if need be. Raises `Unavailable` if something is missing, but not if the compiler fails."""
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    torch = _torch_folder()
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-DTORCH_ASSERT_ONLY_METHOD_OPERATORS"]
    flags += ["-isystem", f"{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds_gradfix" / "emulated_cuda"
    return built(SOURCES / "library.cpp", flags, cache, depends_on=[torch / "version.py", *sorted(SOURCES.glob("*.h"))])


def built(source, flags, cache, depends_on=()):
    """The library appears under its name only when it is whole, and the lock goes with a process that is killed."""
    contents = [path.read_bytes() for path in (source, *depends_on)]
    library = cache / hashlib.sha256(repr((flags, contents)).encode()).hexdigest()[:16] / "library.so"
    if library.exists():
        return library
    if shutil.which("g++") is None:
        raise Unavailable("g++ is not on PATH")
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(source, flags, library)
    return library


def _compile(source, flags, library):
    for left_by_a_killed_build in library.parent.glob("partial-*"):
        shutil.rmtree(left_by_a_killed_build, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=library.parent) as folder:
        partial = Path(folder, library.name)
        command = ["g++", source, "-o", partial, *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=BUILD_SECONDS)
        if result.returncode:
            raise RuntimeError(f"g++ could not build {source}:\n{result.stderr[-4000:]}")
        partial.replace(library)
