"""Which fixtures to run on this machine, and why the others cannot."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Iterator, NamedTuple, Sequence

from ..activation import REGISTRY
from ..registry import Framework, Patch, State
from ..registry.releases import may_hold, why_unaffected
from . import gpus
from .fixture import Fixture, fixtures_of, is_installed
from .ranks import RanksFailed, run_ranks
from .trial import preload
from .workers import WorkerFailed, side_by_side


class Request(NamedTuple):
    ids: Sequence[str]  # of patches; empty for all that apply
    device: str
    gpus: int
    communicators: Sequence[str]  # the first that works is tried first
    runs_all: bool  # also the fixtures that are about no patch


class Entry(NamedTuple):
    patch: str  # empty for a fixture that is about no patch in particular
    framework: str
    fixture: str = ""
    skipped: str = ""
    is_needed: bool = True
    is_broken: bool = False  # its framework is installed, and failed to import


class _Survey(NamedTuple):
    entries: list[Entry]
    is_worth_importing: bool


def plan_for(request: Request, workers: int) -> list[Entry]:
    """Leaves this process ready to fork the ranks."""
    frameworks = [
        framework
        for framework in REGISTRY.frameworks
        if _patches_of(framework, request) and (request.ids or is_installed(framework.module))
    ]
    print(f"Loading {', '.join(framework.name for framework in frameworks)}", file=sys.stderr, flush=True)
    if request.device == "cpu":
        return [entry for framework in frameworks for entry in _entries(framework, request)]
    surveys: dict[Framework, _Survey | WorkerFailed] = {}
    side_by_side({each: functools.partial(_survey, each, request) for each in frameworks}, workers, surveys.__setitem__)
    entries = []
    for framework in frameworks:
        survey = surveys[framework]
        if isinstance(survey, WorkerFailed):
            survey = _Survey(_unusable(framework, request, f"importing {framework.module} failed: {survey}"), False)
        if survey.is_worth_importing:
            preload(framework, request.device)
        entries += survey.entries
    return entries


def _survey(framework: Framework, request: Request) -> _Survey:
    """In a worker, since an import may start CUDA, which no process that is forked afterwards can use."""
    entries = _entries(framework, request)
    if all(entry.skipped for entry in entries):
        return _Survey(entries, False)
    with contextlib.suppress(RanksFailed):
        run_ranks(gpus.compute, 1, device="cuda", transport="gloo", limit=gpus.TALK_LIMIT)
        return _Survey(entries, True)
    print(f"Each rank imports {framework.name} for itself: one that is forked later cannot use CUDA.", file=sys.stderr)
    return _Survey(entries, False)


def _patches_of(framework: Framework, request: Request) -> list[Patch]:
    return [patch for patch in REGISTRY.patches(framework) if not request.ids or patch.id in request.ids]


def _unusable(framework: Framework, request: Request, why: str) -> list[Entry]:
    is_broken = is_installed(framework.module)
    return [
        Entry(each.id, framework.name, skipped=why, is_broken=is_broken) for each in _patches_of(framework, request)
    ]


def _entries(framework: Framework, request: Request) -> list[Entry]:
    if not is_installed(framework.module):
        return _unusable(framework, request, f"{framework.name} is not installed")
    try:
        preload(framework, request.device)
    except Exception as error:
        return _unusable(framework, request, f"importing {framework.module} raised {type(error).__name__}: {error}")
    entries = [entry for patch in _patches_of(framework, request) for entry in _for_patch(framework, patch, request)]
    planned = {entry.fixture for entry in entries}
    for fixture in fixtures_of(framework) if request.runs_all else ():
        # A job with several streams is worth a GPU's time also where its patch is not needed.
        if not fixture.proves or (fixture.gpu_only and request.device == "cuda" and fixture.name not in planned):
            entries.append(Entry("", framework.name, fixture.name, _obstacle(framework, fixture, request), False))
    return entries


def _obstacle(framework: Framework, fixture: Fixture, request: Request) -> str:
    """Under `runs_all` a compiled op is no obstacle yet: it is built when its fixture's turn comes."""
    unbuilt = fixture._replace(needs_op="") if request.runs_all else fixture
    return unbuilt.obstacle(framework, request.device, request.gpus)


def _for_patch(framework: Framework, patch: Patch, request: Request) -> Iterator[Entry]:
    """A patch that is needed but turned off still gets its fixtures run, to show that the job stays wrong."""
    status = next(row for row in REGISTRY.status([framework]) if row.id == patch.id)
    if status.state is State.NOT_NEEDED or (status.state is not State.APPLIED and why_unaffected(framework, patch)):
        if request.ids:
            yield Entry(patch.id, framework.name, skipped=f"not needed: {status.reason}", is_needed=False)
        return
    own = [each for each in fixtures_of(framework) if each.proves == patch.id]
    fixtures = [each for each in own if each.races_on or may_hold(each.fails_on, status.version)]
    yield from (Entry(patch.id, framework.name, each.name, _obstacle(framework, each, request)) for each in fixtures)
    if request.ids and not fixtures:
        yield Entry(patch.id, framework.name, skipped="no fixture shows a fault that it mends", is_needed=patch.mends)
