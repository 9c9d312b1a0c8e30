"""Which work on a device is sure to come before which, and the accesses that nothing orders. Knows no torch.

A clock maps each stream to the last piece of its work that is sure to be done. Every stream and the host have one.
"""

import collections
from typing import NamedTuple

DEVICE, PINNED, PAGEABLE = range(3)  # as in native/kernels.h


class Span(NamedTuple):
    memory: int
    block: int
    start: int
    end: int
    writes: bool


class Finding(NamedTuple):
    """The kinds:

    race: two streams touch the same bytes, one of them writes, and nothing orders them.
    reuse: freed memory may be handed out and written while another stream still uses it, for want of record_stream.
    host write: the host changes pinned memory that a copy in flight still reads.
    capture: the host waits for the device while a graph is captured.
    """

    kind: str
    first: str
    second: str

    def __str__(self):
        return f"{self.kind}: {self.first}, then {self.second}"


class Findings(NamedTuple):
    races: collections.Counter  # by Finding
    host_waits: collections.Counter  # by what the host waited in, and where


class Work(NamedTuple):
    stream: int
    tick: int
    description: str

    def is_done_by(self, clock):
        return clock.get(self.stream, 0) >= self.tick


class Block:
    def __init__(self, home=None):
        self.home = home  # the stream that it was allocated on
        self.safe_streams = {home}
        self.uses = {}  # (stream, span) -> the last such Work


def join(clock, other):
    for stream, tick in other.items():
        if clock.get(stream, 0) < tick:
            clock[stream] = tick


class Timeline:
    def __init__(self):
        self.host = {}
        self.findings = Findings(collections.Counter(), collections.Counter())
        self._clocks = collections.defaultdict(dict)
        self._blocks, self._youngest = {}, 0
        self._unfinished = collections.defaultdict(list)  # by home: (the youngest block at the time, Work on freed one)

    def take_findings(self):
        found, self.findings = self.findings, Findings(collections.Counter(), collections.Counter())
        return found

    def clock(self, stream):
        """What the next work that the host gives to this stream will come after."""
        join(self._clocks[stream], self.host)
        return self._clocks[stream]

    def everything(self):
        return {stream: clock.get(stream, 0) for stream, clock in self._clocks.items()}

    def stream_waits(self, stream, clock):
        join(self.clock(stream), clock)

    def host_waits(self, clock, description):
        self.findings.host_waits[description] += 1
        join(self.host, clock)

    def host_has_seen(self, clock):
        return all(self.host.get(stream, 0) >= tick for stream, tick in clock.items())

    def allocate(self, number, stream):
        self._blocks[number], self._youngest = Block(stream), number

    def record_stream(self, number, stream):
        if number in self._blocks:
            self._blocks[number].safe_streams.add(stream)

    def free(self, number):
        """torch's allocator may hand the memory out again at once, to the stream that it was allocated on."""
        block = self._blocks.pop(number)
        for work in block.uses.values():
            if work.stream not in block.safe_streams:
                self._unfinished[block.home].append((self._youngest, work))

    def run(self, stream, spans, description):
        clock = self.clock(stream)
        clock[stream] = clock.get(stream, 0) + 1
        for span in spans:
            if span.memory == PINNED:
                self._blocks.setdefault(span.block, Block())
            if span.block in self._blocks:
                verb = "write" if span.writes else "read"
                self._touch(span, Work(stream, clock[stream], f"{verb} by {description}"), clock)
        return Work(stream, clock[stream], description)

    def _touch(self, span, work, clock):
        block = self._blocks[span.block]
        for (_, other), earlier in block.uses.items():
            overlaps = other.start < span.end and span.start < other.end
            if overlaps and (span.writes or other.writes) and not earlier.is_done_by(clock):
                self.findings.races[Finding("race", earlier.description, work.description)] += 1
        if span.writes and not block.uses:
            self._check_reuse(span.block, block.home, work, clock)
        block.uses[work.stream, span] = work

    def _check_reuse(self, number, home, first_write, clock):
        """The block may lie where any block lay that its stream had freed before."""
        unfinished, self._unfinished[home] = self._unfinished[home], []
        for youngest, earlier in unfinished:
            if earlier.is_done_by(self.clock(home)):
                continue
            if number > youngest and not earlier.is_done_by(clock):
                self.findings.races[Finding("reuse", earlier.description, first_write.description)] += 1
            else:
                self._unfinished[home].append((youngest, earlier))
