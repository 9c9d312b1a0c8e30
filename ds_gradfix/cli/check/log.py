"""Read a run's output as it grows, and find the error that started a failure."""

from __future__ import annotations

import collections
import os
import re
from typing import IO, Any, Mapping, Sequence

from _ds_gradfix_boot.trial import OUTSIDE_THE_VIEW

_TAIL_LINES, _TRACEBACK_LINES = 40, 16
_ERROR = re.compile(r"(Error|Exception|\berror): |Error$|Segmentation fault|not found$|No such file or|\bKilled\b")
# What a launcher or a peer says when a rank has failed.
_ECHO = re.compile(r"ChildFailedError|CalledProcessError|ProcessRaisedException|Connection (reset|closed)|Broken pipe")


class Log:
    """`causes` has an explanation for each errno, which is noted if that error's message turns up in the output."""

    def __init__(self, file: IO[bytes], causes: Mapping[int, str]) -> None:
        self._file, self._partial = file, b""
        self._causes = {os.strerror(number): cause for number, cause in causes.items()}
        self.tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self.explained: dict[str, str] = {}  # the first line for each cause
        self.says_outside_the_view = False
        self._first_error: list[str] = []

    def read(self, to_the_end: bool = False) -> None:
        *lines, self._partial = (self._partial + self._file.read() + b"\n" * to_the_end).split(b"\n")
        for whole in filter(None, (each.decode(errors="replace").rstrip() for each in lines)):
            line = whole.rpartition("\r")[2]  # the last state of a progress bar
            self.tail.append(line)
            self.says_outside_the_view |= OUTSIDE_THE_VIEW in line
            self.explain(line)
            if not self._first_error and _ERROR.search(line) and not _ECHO.search(line):
                self._first_error = list(self.tail)

    def explain(self, line: str) -> None:
        for words, cause in self._causes.items():
            if words in line:
                self.explained.setdefault(cause, line.strip())

    def first_error(self, uncaught: Sequence[Mapping[str, Any]]) -> tuple[str, list[str]]:
        """Its headline and its traceback. Prefers `uncaught` exceptions: an error in the output may be harmless."""
        causes = [error for error in uncaught if not _ECHO.search(error["headline"])]
        if not causes and self._first_error:
            return self._first_error[-1].strip(), self._first_error[-_TRACEBACK_LINES:]
        if not uncaught:
            return "", []
        # Launch scripts also run small programs whose failure they put up with.
        first = min(causes or uncaught, key=lambda error: (not error["has_torch"], error["time"]))
        return first["headline"], first["lines"][-_TRACEBACK_LINES:]
