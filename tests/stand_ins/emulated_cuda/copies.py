"""Copies between the device and pinned memory, which finish as late as a GPU may finish them."""

import ctypes
from typing import NamedTuple

from .timeline import Finding, Span, Work


class _InFlight(NamedTuple):
    work: Work
    span: Span
    data: bytes


def _read(span):
    return ctypes.string_at(span.start, span.end - span.start)


def _write(span, data):
    ctypes.memmove(span.start, data, len(data))


class PinnedCopies:
    def __init__(self, timeline):
        self._timeline = timeline
        self._to_host, self._to_device, self._overwritten = [], [], None

    def before_copy_to_host(self, work, span):
        self._overwritten = _InFlight(work, span, _read(span))
        # If an earlier copy still reads these bytes, that is between streams, and the timeline's to judge.
        self._to_device = [c for c in self._to_device if c.span.end <= span.start or span.end <= c.span.start]

    def after_copy(self):
        """Put the old bytes back, so that a host that reads too early gets them."""
        if self._overwritten:
            work, span, old = self._overwritten
            self._to_host.append(_InFlight(work, span, _read(span)))
            _write(span, old)
            self._overwritten = None

    def before_copy_to_device(self, work, span):
        self._land(self._timeline.clock(work.stream))
        self._to_device.append(_InFlight(work, span, _read(span)))

    def after_host_wait(self):
        host = self._timeline.host
        for work, span, data in self._to_device:
            if work.is_done_by(host) and _read(span) != data:
                self._timeline.findings.races[Finding("host write", work.description, "a write by the host")] += 1
        self._to_device = [copy for copy in self._to_device if not copy.work.is_done_by(host)]
        self._land(host)

    def _land(self, clock):
        for work, span, data in self._to_host:
            if work.is_done_by(clock):
                _write(span, data)
        self._to_host = [copy for copy in self._to_host if not copy.work.is_done_by(clock)]
