"""Printing that the commands share."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Iterator, Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Frameworks print as they are imported, which would spoil a JSON report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
