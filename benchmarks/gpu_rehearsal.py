"""How long the first four parts of `verify --device cuda` would take on one GPU, from a rehearsal on the emulator.

usage: python benchmarks/gpu_rehearsal.py [--record FILE]

The emulator is a stand-in, not a GPU. So this counts CPU seconds, which a machine's load hardly moves: the command's
start-up as it is, and the runs spread over 8 workers, with an allowance for each rank's start of CUDA and NCCL.
"""

from __future__ import annotations

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from ds_gradfix.verify.schedule import PARTS

EMULATOR = Path(__file__).resolve().parent.parent / "tests" / "stand_ins" / "emulated_cuda"
WORKERS, CUDA_START_SECONDS, FIRST_PARTS = 8, 5.0, PARTS[:4]


def rehearse(record: Path) -> float:
    """Cuts the command off at the first result of a later part. Returns its CPU seconds, with its children's."""
    command = [sys.executable, EMULATOR, sys.executable, "-m", "ds_gradfix", "verify", "--device", "cuda"]
    environment = {**os.environ, "EMULATED_CUDA_GPUS": "1", "OMP_NUM_THREADS": "1"}
    options = ["--record", record, "--workers", "1"]  # so that the results come in their order
    with subprocess.Popen([*command, *options], env=environment, stderr=subprocess.PIPE, text=True) as job:
        try:
            for line in job.stderr or ():
                print(line, end="", file=sys.stderr)
                if f"] {PARTS[4]}:" in line:
                    return sum(psutil.Process(job.pid).cpu_times()[:4])
        finally:
            job.terminate()
    raise SystemExit("the command ended before its fifth part")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", type=Path, help="keep the record in this new file")
    with tempfile.TemporaryDirectory() as folder:
        record = parser.parse_args().record or Path(folder, "record.json")
        all_seconds = rehearse(record)
        runs = json.loads(record.read_text())["runs"]
    by_part = collections.defaultdict(list)
    for run in runs:
        by_part[run["part"]].append(run)
    total = all_seconds - sum(run["cpu_seconds"] for run in runs)
    print(f"{'part':12} {'runs':>5} {'ranks':>6} {'CPU s':>6} {'counted s':>10}  not right")
    print(f"{'start-up':12} {'':>5} {'':>6} {total:6.0f} {total:10.0f}")
    for part in FIRST_PARTS:
        ranks, seconds = (sum(run[key] for run in by_part[part]) for key in ("ranks", "cpu_seconds"))
        counted = (seconds + CUDA_START_SECONDS * ranks) / WORKERS
        failed = [run["fixture"] for run in by_part[part] if run["result"] not in ("ok", "refused")]
        print(f"{part:12} {len(by_part[part]):5} {ranks:6} {seconds:6.0f} {counted:10.0f}  {' '.join(failed)}")
        total += counted
    print(f"{total / 60:.1f} minutes in all")


if __name__ == "__main__":
    main()
