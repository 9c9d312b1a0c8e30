"""Starts the emulator in every interpreter that has this folder on its PYTHONPATH."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))

from stand_ins import emulated_cuda

emulated_cuda.start()
