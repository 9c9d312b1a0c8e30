"""Starts the emulator in every interpreter that has this folder on its PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
sys.path.append(str(_HERE.parents[2]))

from stand_ins import emulated_cuda  # noqa: E402


def _run_the_next_sitecustomize():
    folders = [Path(entry).resolve() for entry in sys.path]
    later = [str(folder) for folder in folders[folders.index(_HERE) :] if folder != _HERE]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", later):
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if not emulated_cuda.is_on():  # the next one may run this one in turn
    emulated_cuda.start()
    _run_the_next_sitecustomize()
