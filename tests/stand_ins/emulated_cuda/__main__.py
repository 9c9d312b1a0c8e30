"""Run a command with an emulated cuda device in each of its Python processes. This is a stand-in, not a GPU.

usage: python tests/stand_ins/emulated_cuda COMMAND [ARGUMENT ...]
"""

import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SKIPPED = 77  # the status that test harnesses take for a skip


def main(command):
    sys.path[0] = str(HERE.parents[1])
    from stand_ins.emulated_cuda.build import Unavailable, library_path

    if not command or command[0].startswith("-"):
        sys.exit(__doc__)
    try:
        library_path()
    except Unavailable as reason:
        print(f"The cuda emulator cannot run here: {reason}.", file=sys.stderr)
        sys.exit(SKIPPED)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE / "site_hook"), os.environ.get("PYTHONPATH")]))
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
