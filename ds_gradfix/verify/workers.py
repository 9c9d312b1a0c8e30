"""Run tasks side by side, each in a process that is forked from this one and leaves it as it was."""

from __future__ import annotations

import collections
import contextlib
import math
import multiprocessing
import shutil
import tempfile
import time
from multiprocessing.connection import wait
from typing import Any, Callable, Mapping, TypeVar

import psutil

from .ranks import end_with_parent

Key = TypeVar("Key")
Result = TypeVar("Result")


class OutOfTime(Exception):
    pass


class WorkerFailed(Exception):
    pass


def side_by_side(
    tasks: Mapping[Key, Callable[[], Result]],
    workers: int,
    keep: Callable[[Key, Result | WorkerFailed], None],
    deadline: float = math.inf,
) -> None:
    """Tasks start in their order, and `keep` gets each result as it comes. At the deadline the others are ended."""
    context = multiprocessing.get_context("fork")
    waiting = collections.deque(tasks)
    running: dict[Any, tuple[Key, Any]] = {}
    folder = tempfile.mkdtemp(prefix="ds_gradfix-")  # a worker that is ended cannot tidy up
    try:
        while waiting or running:
            if time.monotonic() >= deadline:
                raise OutOfTime
            while waiting and len(running) < workers:
                key, (reader, writer) = waiting.popleft(), context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(tasks[key], folder, writer))
                process.start()
                running[reader] = key, process
                writer.close()
            for pipe in wait(list(running), timeout=min(deadline - time.monotonic(), 60)):
                key, process = running[pipe]
                result = _result_from(pipe, process)
                del running[pipe]
                keep(key, result)
    finally:
        for _, process in running.values():
            _end(process)
        shutil.rmtree(folder, ignore_errors=True)  # a rank that is dying may still write there


def in_a_worker(task: Callable[[], Result]) -> Result:
    results: dict[None, Result | WorkerFailed] = {}
    side_by_side({None: task}, 1, results.__setitem__)
    result = results[None]
    if isinstance(result, WorkerFailed):
        raise result
    return result


def _result_from(pipe: Any, process: Any) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return WorkerFailed(f"its process died with exit code {process.exitcode}")
    finally:
        _end(process)  # a framework's threads may keep it from ending


def _end(process: Any) -> None:
    """Kill a worker and its descendants, which are ranks or compilers."""
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
    for each in (process, *family):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.join()


def _work(task: Callable[[], Any], folder: str, results: Any) -> None:
    end_with_parent()
    tempfile.tempdir = folder
    try:
        result = task()
    except Exception as error:
        result = WorkerFailed(f"{type(error).__name__}: {error}")
    results.send(result)
