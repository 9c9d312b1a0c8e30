"""Run a function on several ranks of this machine, under a time limit, and leave no process behind."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Callable

import psutil

from . import gpus

TIME_LIMIT = 120.0
IDLE_LIMIT = 3.0
_PR_SET_PDEATHSIG = 1


class RanksFailed(Exception):
    """`output` is what the ranks printed, tracebacks included."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class RanksCrashed(RanksFailed):
    pass


class RanksHung(RanksFailed):
    pass


def run_ranks(
    work: Callable[[], Any],
    world: int,
    *,
    device: str = "cpu",
    limit: float = TIME_LIMIT,
    idle_limit: float | None = IDLE_LIMIT,
    fresh: bool = False,
    transport: str = "",
) -> list[Any]:
    """What `work` returned on each rank, with the default process group ready.

    Ranks are forked, so they inherit the imported frameworks and start at once. A process that has started CUDA needs
    `fresh`: each rank is then a new interpreter, and `work` must pickle. CPU ranks that have all been asleep for
    `idle_limit` seconds count as hung, which is both quicker than `limit` and fairer to a busy machine.

    On "cuda", ranks share GPUs if there are too few. They talk through NCCL, which makes each communicator at its first
    use, or with its group if `transport` is "eager". With "gloo" they talk as CPU ranks do.
    """
    context: Any = multiprocessing.get_context("spawn" if fresh else "fork")
    processes, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="ds_gradfix-") as folder:
        try:
            for rank in range(world):
                reader, writer = context.Pipe(duplex=False)
                pipes.append(reader)
                join = functools.partial(_join_process_group, rank, world, device, folder, transport)
                process = context.Process(target=_rank_main, args=(join, work, rank, folder, limit, writer))
                process.start()
                processes.append(process)
                writer.close()
            return _collect(processes, pipes, limit, idle_limit if device == "cpu" else None)
        except RanksFailed as failure:
            logs = sorted(Path(folder).glob("*.log"))
            failure.output = "".join(f"--- {log.stem}\n{log.read_text(errors='replace')}" for log in logs)
            raise
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
            for pipe in pipes:
                pipe.close()


def _collect(processes: list[Any], pipes: list[Any], limit: float, idle_limit: float | None) -> list[Any]:
    results: dict[int, Any] = {}
    started = active_at = time.monotonic()
    ticks_then = 0
    while len(results) < len(pipes):
        for pipe in wait([pipe for rank, pipe in enumerate(pipes) if rank not in results], timeout=0.1):
            rank = pipes.index(pipe)
            try:
                error, results[rank] = pipes[rank].recv()
            except EOFError:
                processes[rank].join(1)
                raise RanksCrashed(f"rank {rank} died with exit code {processes[rank].exitcode}") from None
            if error:
                raise RanksCrashed(f"rank {rank}: {error}")
        now, ticks = time.monotonic(), _ticks_if_all_asleep(processes)
        if ticks is None or ticks > ticks_then + 1:
            active_at, ticks_then = now, ticks or ticks_then
        stalled = idle_limit is not None and now - active_at > idle_limit
        if len(results) < len(pipes) and (stalled or now - started > limit):
            waiting = ", ".join(str(rank) for rank in range(len(pipes)) if rank not in results)
            raise RanksHung(f"rank {waiting} had not finished after {now - started:.0f} s")
    return [results[rank] for rank in range(len(pipes))]


def _ticks_if_all_asleep(processes: list[Any]) -> int | None:
    """The CPU time of the ranks' main threads in hundredths of a second, or None if one is running or has gone.

    A rank that waits for a running process of its own, such as a compiler, counts as running.
    """
    try:
        ranks = [psutil.Process(process.pid) for process in processes]
        if any(rank.status() != psutil.STATUS_SLEEPING for rank in ranks):
            return None
        if any(child.status() == psutil.STATUS_RUNNING for rank in ranks for child in rank.children(recursive=True)):
            return None
        main_threads = [thread for rank in ranks for thread in rank.threads() if thread.id == rank.pid]
    except (psutil.Error, OSError):
        return None
    ticks = round(100 * sum(thread.user_time + thread.system_time for thread in main_threads))
    return ticks if len(main_threads) == len(ranks) else None  # only Linux tells which thread is the main one


def _rank_main(
    join: Callable[[], None], work: Callable[[], Any], rank: int, folder: str, limit: float, results: Any
) -> None:
    end_with_parent()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(limit) + 10)  # for systems without prctl
    log = os.open(os.path.join(folder, f"rank {rank}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    faulthandler.enable(log)  # a test runner points it at the terminal
    warnings.simplefilter("ignore")
    tempfile.tempdir = folder  # the parent removes it, even if the rank is killed
    try:
        join()
        results.send(("", work()))
    except BaseException as error:
        traceback.print_exc()
        results.send((f"{type(error).__name__}: {error}", None))
    signal.pause()  # stay connected, as a real job does, or peers would report a closed socket instead of the cause


def end_with_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _join_process_group(rank: int, world: int, device: str, folder: str, transport: str) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    # Without LOCAL_SIZE, old releases of DeepSpeed call numactl to count CPU devices.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_SIZE=str(world))
    # Frameworks insist on an address, but nothing listens there: the ranks meet in a file.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    import torch

    torch.set_num_threads(1)
    options: dict[str, Any] = {}
    if device == "cuda":
        os.environ.update(gpus.variables_for(rank, world, torch.cuda.device_count()))
        os.environ.setdefault("NCCL_DEBUG", "WARN")  # or NCCL does not say why it fails
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # the same bits on every stream
        own = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(own)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        options = {"device_id": own} if transport == "eager" else {}
        if transport == "gloo":
            from .staging import stage_through_the_host

            stage_through_the_host()
    backend = "nccl" if device == "cuda" and transport != "gloo" else "gloo"
    store = torch.distributed.FileStore(os.path.join(folder, "store"), world)
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world, **options)
