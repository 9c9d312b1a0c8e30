"""Printing that the commands share."""

from __future__ import annotations

import contextlib
import os
import sys
import textwrap
from typing import Iterator, Sequence

WIDTH = 120


def paragraph(text: str, indent: int = 0, max_lines: int | None = None) -> list[str]:
    """Never breaks a line at a hyphen, so that patch ids stay whole."""
    first, later = " " * indent, " " * (indent + 2)
    return textwrap.wrap(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_on_hyphens=False,
        max_lines=max_lines,
        placeholder=" ...",
    )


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


@contextlib.contextmanager
def output_discarded() -> Iterator[None]:
    """For the frameworks' start-up logs, which also come from their C code and from handlers that hold a stream."""
    streams, saved = (sys.stdout, sys.stderr), (os.dup(1), os.dup(2))
    for stream in streams:
        stream.flush()
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, stream, original in zip((1, 2), streams, saved):
            stream.flush()
            os.dup2(original, descriptor)
            os.close(original)
