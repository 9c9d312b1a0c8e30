"""The emulated cuda device, a stand-in, builds once, survives other builds, and says why where it cannot run."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from stand_ins.emulated_cuda import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")
# Stands in for g++, which is given: SOURCE -o LIBRARY. It writes half, waits as long as the source says, and goes on.
COMPILER = """#!/bin/sh
echo run >>"$1.runs"
printf half >"$3"
sleep "$(cat "$1")" || { echo "cannot compile that" >&2; exit 1; }
printf " and the rest" >>"$3"
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    compiler = tmp_path / "g++"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "library.cpp").write_text("0.2")
    return tmp_path / "library.cpp"


def built(source):
    return build.built(source, [], source.with_name("cache"))


def runs(source):
    return len(source.with_suffix(".cpp.runs").read_text().split())


def test_builds_at_the_same_time_compile_once_and_all_get_the_whole_library(source):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        contents = set(pool.map(lambda _: built(source).read_text(), range(3)))
    assert (contents, runs(source)) == ({"half and the rest"}, 1)


def test_a_changed_source_is_built_again(source):
    first = built(source)
    source.write_text("0")
    assert built(source) != first
    assert runs(source) == 2


def test_a_killed_build_leaves_nothing_that_the_next_one_would_use(source):
    source.write_text("1")
    program = "import sys, pathlib, build; s = pathlib.Path(sys.argv[1]); build.built(s, [], s.with_name('cache'))"
    command = [sys.executable, "-c", program, source]
    with subprocess.Popen(command, cwd=Path(build.__file__).parent, start_new_session=True) as process:
        while process.poll() is None and not list(source.parent.glob("cache/*/partial-*/*")):
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    library = built(source)
    assert (library.read_text(), runs(source)) == ("half and the rest", 2)
    assert not list(library.parent.glob("partial-*"))


def test_a_compilers_error_is_shown_and_is_no_reason_to_skip(source):
    source.write_text("nonsense")
    with pytest.raises(RuntimeError, match="cannot compile that"):
        built(source)


def test_without_a_compiler_the_command_is_skipped_with_a_reason(tmp_path):
    environment = {**os.environ, "PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, Path(build.__file__).parent, sys.executable, "-c", "print('ran')"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (77, "")
    assert result.stderr.startswith("The cuda emulator cannot run here: ")
