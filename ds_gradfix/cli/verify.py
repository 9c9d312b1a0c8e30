"""Run each applicable patch's fixtures on real ranks, stock and patched, against single-process PyTorch."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import sys
import time
from typing import Callable

from .. import activation
from ..activation.settings import check_ids
from ..errors import GradfixError
from ..verify import compiled_ops, gpus
from ..verify.fixture import is_installed
from ..verify.outcome import outcome_of
from ..verify.plan import Request, plan_for
from ..verify.schedule import Run, Schedule
from ..verify.workers import OutOfTime, WorkerFailed, in_a_worker
from .output import stdout_to_stderr
from .record import Record
from .verify_report import ProgressLines, as_json, as_text

_COMMUNICATORS = {"both": ("eager", "lazy"), "lazy": ("lazy",), "eager": ("eager",)}
_MOST_WORKERS = 8
_GPU_MIB_A_WORKER = 8 << 10  # each rank has a CUDA context, and DeepSpeed's default buckets


def _positive(kind: type) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        number = kind(text)
        if not number > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return number

    return positive_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="patches to verify (default: all that apply here)")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: cuda with 2+ GPUs")
    parser.add_argument(
        "--communicators",
        choices=_COMMUNICATORS,
        default="both",
        help="on cuda: whether NCCL connects at first use (lazy) or with each group (eager, as with device_id)",
    )
    parser.add_argument("--record", metavar="FILE", help="write hardware, versions and results to this new file")
    parser.add_argument("--resume", action="store_true", help="go on from the record, if there is one")
    parser.add_argument(
        "--budget", type=_positive(float), default=math.inf, metavar="SECONDS", help="stop after so long"
    )
    parser.add_argument("--workers", type=_positive(int), help="runs at a time (default: by cores and GPU memory)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.budget
    ids = check_ids(options.ids, "the command line", activation.known_ids)
    if options.resume and options.record is None:
        raise GradfixError("--resume goes on from a record: name it with --record FILE")
    runs_all = options.record is not None and not ids
    with stdout_to_stderr(), compiled_ops.allowed() if runs_all else contextlib.nullcontext():
        device, machine = _choose_device(options.device)
        request = Request(sorted(ids), device, len(machine.gpus), _COMMUNICATORS[options.communicators], runs_all)
        record = None if options.record is None else Record(options.record, request, machine, options.resume)
        workers = options.workers or _workers_for(machine)
        schedule = Schedule(request, plan_for(request, workers), record.earlier_runs if record else {})
        _work_off(schedule, workers, deadline, record)
    outcome = outcome_of(schedule)
    print(json.dumps(as_json(outcome), indent=2) if options.json else as_text(outcome))
    if record:
        record.write(outcome, schedule.finished)
        advice = " The same command with --resume goes on from it." * bool(outcome.runs_left)
        print(f"The record is in {options.record}.{advice}", file=sys.stderr)
    if outcome.not_verified:
        print(f"ds-gradfix: not verified: {outcome.not_verified}", file=sys.stderr)
    return 1 if outcome.wrong else 3 if outcome.not_verified else 0


def _work_off(schedule: Schedule, workers: int, deadline: float, record: Record | None) -> None:
    progress = ProgressLines(schedule, deadline)

    def after_each(run: Run) -> None:
        if record:
            record.write(outcome_of(schedule), schedule.finished)
        print(progress.line_for(run), file=sys.stderr, flush=True)

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # or compilers would go on without us
    try:
        schedule.work_off(workers, deadline, after_each)
    except OutOfTime:
        print("The budget is spent.", file=sys.stderr)
    finally:
        signal.signal(signal.SIGTERM, before)


def _choose_device(wanted: str) -> tuple[str, gpus.Machine]:
    """Only workers ask about GPUs: the ranks are forked from this process, and so it must not start CUDA."""
    if not is_installed("torch"):
        raise GradfixError("verify trains small models, which needs torch, and torch is not installed")
    import torch

    try:
        count = 0 if wanted == "cpu" else in_a_worker(torch.cuda.device_count)
        if count >= (2 if wanted == "auto" else 1):
            return "cuda", in_a_worker(gpus.describe_machine)
    except WorkerFailed as failure:
        raise GradfixError(f"CUDA does not start on this machine: {failure}") from None
    if wanted == "cuda":
        raise GradfixError("--device cuda was asked for, but torch finds no GPU")
    if count:
        print("Running on the CPU. With --device cuda the ranks share this machine's GPU.", file=sys.stderr)
    return "cpu", gpus.Machine([], {})


def _workers_for(machine: gpus.Machine) -> int:
    """One worker for every two cores, since most fixtures have two ranks, as far as the GPUs' memory allows."""
    fitting = [gpu["memory_mib"] // _GPU_MIB_A_WORKER for gpu in machine.gpus]
    return max(1, min(_MOST_WORKERS, (os.cpu_count() or 1) // 2, *fitting))
