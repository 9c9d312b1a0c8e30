"""What the throwaway view adds to a run of `ds-gradfix check`: seconds in the view, less seconds with --in-place."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = {"nothing": "pass", "imports": "import deepspeed, transformers.trainer"}


def seconds(folder: str, code: str, *options: str) -> tuple[float, float]:
    """On the clock, and in the kernel, which does the view's work and varies less with the machine's load."""
    command = [sys.executable, "-m", "ds_gradfix", "check", "--json", "--only=patched", *options, "--"]
    started, kernel = time.perf_counter(), os.times().children_system
    done = subprocess.run([*command, sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    taken = time.perf_counter() - started, os.times().children_system - kernel
    if '"verdict": "not checked"' not in done.stdout:
        sys.exit(done.stdout + done.stderr)
    Path(json.loads(done.stdout)["runs"]["patched"]["log"]).unlink()
    return taken


def fill(folder: Path, files: int) -> None:
    """Half of the files lie in the folder itself, and half in folders of a hundred. One is a hole of 100 GB."""
    for number in range(files // 2):
        (folder / str(number // 100)).mkdir(exist_ok=True)
        (folder / str(number // 100) / str(number)).touch()
        (folder / f"file-{number}").touch()
    with open(folder / "weights", "wb") as file:
        file.truncate(100 * 10**9 if files else 0)
    os.sync()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[0, 200_000], help="in the working folder")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for files in options.files:
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), files)
            for name, code in JOBS.items():
                pairs = [(seconds(folder, code), seconds(folder, code, "--in-place")) for _ in range(options.rounds)]
                view, in_place = ([min(column) for column in zip(*runs)] for runs in zip(*pairs))  # load only adds
                added = f"{view[0] - in_place[0]:+.2f} s, and {view[1] - in_place[1]:+.2f} s in the kernel"
                print(f"{files:>7} files  {name:8} {in_place[0]:5.2f} s in place; in the view {added}", flush=True)


if __name__ == "__main__":
    main()
