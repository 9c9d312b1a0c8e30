"""The runs that a plan takes, in the order of what they would teach, and what each has found."""

from __future__ import annotations

import functools
import os
import time
from typing import Callable, Iterator, NamedTuple

from ..activation import REGISTRY
from ..errors import GradfixError
from ..registry import Framework
from . import compiled_ops, gpus
from .fixture import Fixture, fixtures_of
from .plan import Entry, Request
from .ranks import TIME_LIMIT
from .trial import PATCHED, STOCK, Verdict, run_fixture, try_transport
from .workers import WorkerFailed, side_by_side

PARTS = ("NCCL alone", "GPU only", "patched", "the check", "stock", "lazy communicators", "compiled ops")
_ALONE, _GPU_ONLY, _PATCHED, _CHECK, _STOCK, _LAZY, _COMPILED = PARTS


class Run(NamedTuple):
    part: str
    ranks: int
    transport: str  # eager or lazy, which are NCCL's, or gloo
    framework: str = ""  # empty, like the fixture, for the transport alone
    fixture: str = ""
    stock: bool = False


class Finished(NamedTuple):
    verdict: Verdict
    seconds: float
    cpu_seconds: float


class Schedule:
    """`finished` may hold an earlier command's runs, and gets the new ones."""

    def __init__(self, request: Request, entries: list[Entry], finished: dict[Run, Finished]) -> None:
        self.request, self.entries, self.finished = request, entries, finished
        wanted = dict.fromkeys((entry.framework, entry.fixture) for entry in entries if not entry.skipped)
        shipped = {
            (framework.name, fixture.name): (framework, fixture)
            for framework in REGISTRY.frameworks
            if any(name == framework.name for name, _ in wanted)
            for fixture in fixtures_of(framework)
        }
        self._fixtures: dict[tuple[str, str], tuple[Framework, Fixture]] = {key: shipped[key] for key in wanted}

    def fixture_of(self, named: Entry | Run) -> Fixture:
        return self._fixtures[named.framework, named.fixture][1]

    def verdict_of(self, run: Run) -> Verdict | None:
        return self.finished[run].verdict if run in self.finished else None

    def communicators_for(self, ranks: int) -> list[str]:
        """A lone rank has nobody to connect to."""
        return [] if self.request.device == "cpu" else list(self.request.communicators) if ranks > 1 else ["lazy"]

    def refusal_of(self, ranks: int, transport: str) -> Verdict | None:
        """The verdict on the transport alone, if it has been tried and cannot be used."""
        verdict = self.verdict_of(Run(_ALONE, ranks, transport))
        return None if verdict is None or verdict.right else verdict

    def _falls_back(self, ranks: int) -> bool:
        refusals = [self.refusal_of(ranks, way) for way in self.communicators_for(ranks)]
        return all(refusals) and any(each and each.result != "unsupported" for each in refusals)

    def _transports_for(self, ranks: int) -> list[str]:
        ways = ["gloo"] if self.request.device == "cpu" or self._falls_back(ranks) else self.communicators_for(ranks)
        return [way for way in ways if not self.refusal_of(ranks, way)]

    def runs_of(self, framework: str, name: str) -> list[Run]:
        """The first is patched, and the second is the same on stock. There are none if no transport works."""
        fixture = self._fixtures[framework, name][1]
        ways = self._transports_for(fixture.ranks)
        first = _CHECK if fixture.tries_the_check else _GPU_ONLY if fixture.gpu_only else _PATCHED
        return [
            Run(_COMPILED if fixture.needs_op else part, fixture.ranks, way, framework, name, stock=part == _STOCK)
            for part, way in zip((first, _STOCK, _LAZY), ways[:1] + ways)
        ]

    def _runs_alone(self) -> Iterator[Run]:
        for ranks in sorted({fixture.ranks for _, fixture in self._fixtures.values()}):
            ways = self.communicators_for(ranks) + ["gloo"] * self._falls_back(ranks)
            yield from (Run(_ALONE, ranks, way) for way in ways)

    def runs_left(self) -> list[Run]:
        """A transport that has not been tried yet is taken to work."""
        runs = [*self._runs_alone(), *(run for key in self._fixtures for run in self.runs_of(*key))]
        return sorted((run for run in runs if run not in self.finished), key=lambda run: PARTS.index(run.part))

    def work_off(self, workers: int, deadline: float, after_each: Callable[[Run], None]) -> None:
        """Raises `OutOfTime` at the deadline."""

        def keep(run: Run, result: Finished | WorkerFailed) -> None:
            if isinstance(result, WorkerFailed):
                raise GradfixError(f"could not run {run.fixture or run.part}: {result}")
            self.finished[run] = result
            after_each(run)

        for parts in ([_ALONE], PARTS[:-1], [_COMPILED]):
            while runs := [run for run in self.runs_left() if run.part in parts]:
                ops = {op for run in runs if run.part == _COMPILED and (op := self.fixture_of(run).needs_op)}
                compiled_ops.build_side_by_side(sorted(ops), self.request.device, deadline)
                side_by_side({run: functools.partial(self._timed, run) for run in runs}, workers, keep, deadline)

    def _timed(self, run: Run) -> Finished:
        """In a worker, whose only children are the ranks."""
        started = time.monotonic()
        verdict = self._verdict_on(run)
        return Finished(verdict, round(time.monotonic() - started, 2), round(sum(os.times()[:4]), 2))

    def _verdict_on(self, run: Run) -> Verdict:
        device = self.request.device
        if run.part == _ALONE:
            return try_transport(run.ranks, self.request.gpus, run.transport)
        framework, fixture = self._fixtures[run.framework, run.fixture]
        if fixture.needs_op and (problem := compiled_ops.obstacle(fixture.needs_op, device)):
            return Verdict("unsupported", problem)
        plugin = STOCK if run.stock else PATCHED
        return run_fixture(framework, fixture, plugin, device, transport=run.transport, limit=self._limit_of(run))

    def _limit_of(self, run: Run) -> float:
        """Ranks that wait in NCCL look busy, so only time shows stock's hangs. The patched run sets the pace."""
        patched = self.finished.get(self.runs_of(run.framework, run.fixture)[0])
        if run.stock and patched and self.request.device == "cuda":
            return min(TIME_LIMIT, gpus.START_SECONDS + 3 * patched.seconds)
        return TIME_LIMIT
