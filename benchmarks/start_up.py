"""What the plugin adds to Python's start, installed as users install it, in a temporary environment."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS = 21
MODULES = {"_ds_gradfix_boot": "Every start of Python (the `.pth` file)", "ds_gradfix": "`import ds_gradfix`"}
PATCHING = """
import time, deepspeed
from transformers import Trainer
start = time.process_time()
import ds_gradfix
print(time.process_time() - start)
"""
PROJECT = Path(__file__).resolve().parent.parent


def import_milliseconds(python):
    """Each top-level import's time, with all that it imports, in one new interpreter."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DS_GRADFIX")}
    command = [python, "-I", "-X", "importtime", "-c", "import ds_gradfix"]
    report = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    rows = [line.split("|") for line in report.splitlines()[1:]]
    return {module.strip(): int(microseconds) / 1000 for _, microseconds, module in rows}


def patching_milliseconds():
    """In this interpreter's environment, which has the frameworks."""
    done = subprocess.run([sys.executable, "-c", PATCHING], capture_output=True, text=True, check=True)
    return 1000 * float(done.stdout.split()[-1])


def main():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        python = os.path.join(folder, "bin", "python")
        subprocess.run([python, "-m", "pip", "install", "--quiet", str(PROJECT)], check=True)
        runs = [import_milliseconds(python) for _ in range(RUNS)]
    print(f"| Cost of | Median of {RUNS} |\n|---|---|")
    for module, label in MODULES.items():
        print(f"| {label} | {statistics.median(run[module] for run in runs):.1f} ms |")
    patching = statistics.median(patching_milliseconds() for _ in range(5))
    print(f"| The same, and patching, with DeepSpeed and the Trainer loaded (of 5) | {patching:.0f} ms |")


if __name__ == "__main__":
    main()
