"""Build the compiled ops of DeepSpeed that some fixtures need. It takes minutes, so only when asked to."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from typing import Iterator, Sequence

from .workers import WorkerFailed, side_by_side

TIME_LIMIT = 900
_LOAD = "import sys; from deepspeed.ops import op_builder; getattr(op_builder, sys.argv[1] + 'Builder')().load()"
_problems: dict[tuple[str, str], str] | None = None  # by op and device, while building is allowed


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Builds go to a temporary folder, since a killed one leaves a lock that would block the user's own jobs."""
    global _problems
    before = os.environ.get("TORCH_EXTENSIONS_DIR")
    with tempfile.TemporaryDirectory(prefix="ds_gradfix-ops-") as folder:
        os.environ["TORCH_EXTENSIONS_DIR"], _problems = folder, {}
        try:
            yield
        finally:
            _problems = None
            del os.environ["TORCH_EXTENSIONS_DIR"]
            os.environ.update({} if before is None else {"TORCH_EXTENSIONS_DIR": before})


def obstacle(op: str, device: str) -> str:
    """Why ranks cannot load the op, or nothing. Builds it at the first call, if that is allowed."""
    if _problems is None:
        return f"compiles {op}, which only `verify --record` and `pytest --build-ops` do"
    if (op, device) not in _problems:
        _problems[op, device] = _build(op, device)
    return _problems[op, device]


def build_side_by_side(ops: Sequence[str], device: str, deadline: float) -> None:
    """Build the ops in parallel, so that `obstacle` afterwards answers at once."""

    def keep(op: str, problem: str | WorkerFailed) -> None:
        if _problems is not None:
            _problems[op, device] = str(problem)

    side_by_side({op: functools.partial(obstacle, op, device) for op in ops}, len(ops), keep, deadline)


def _build(op: str, device: str) -> str:
    """Tried even without a compiler, since DeepSpeed may have been installed with the op."""
    print(f"Building {op}", file=sys.stderr, flush=True)
    with subprocess.Popen(
        [sys.executable, "-c", _LOAD, op],
        env={**os.environ, "DS_ACCELERATOR": device},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as build:
        try:
            output = build.communicate(timeout=TIME_LIMIT)[0]
        except subprocess.TimeoutExpired:
            return f"{op} was not built within {TIME_LIMIT} s"
        finally:
            if build.returncode is None:
                os.killpg(build.pid, signal.SIGTERM)  # ninja then ends its compilers
    if not build.returncode:
        return ""
    if missing := [tool for tool in (os.environ.get("CXX", "c++"), "ninja") if not shutil.which(tool)]:
        return f"needs {' and '.join(missing)} to compile {op}"
    last_line = output.strip().rpartition("\n")[2]
    return f"{op} does not compile here: {last_line[:200]}"
