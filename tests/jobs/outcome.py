"""Run a job on real ranks, and say how it ended."""

import logging
import tempfile
from typing import NamedTuple

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.ranks import RanksCrashed, RanksHung
from ds_gradfix.verify.trial import PATCHED, on_ranks

from .costs import Meter
from .script import Script


class Outcome(NamedTuple):
    result: str  # right, wrong (in silence), error or hang
    detail: str = ""
    digests: tuple = ()
    output: str = ""
    changes: tuple = ()  # the lines of the log that say that results have changed

    def __str__(self):
        return f"{self.result} {self.detail}"


def _run(job, folder):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("ds_gradfix").addHandler(handler)
    return *Script(job, folder).run(), lines


def outcome_of(job, plugin=PATCHED):
    with tempfile.TemporaryDirectory() as folder:
        try:
            results = on_ranks(DEEPSPEED, lambda device: _run(job, folder), job.config.ranks, plugin)
        except RanksHung as failure:
            return Outcome("hang", str(failure), output=failure.output)
        except RanksCrashed as failure:
            return Outcome("error", str(failure), output=failure.output)
    wrong, digests, logs = zip(*results)
    lines = [line for log in logs for line in log]
    if wrong[0]:
        return Outcome("wrong", wrong[0])
    return Outcome("right", digests=digests, changes=tuple(line for line in lines if "changes results" in line))


def costs_of(job, plugin=PATCHED):
    """Those of each step, on the last rank."""

    def work(device):
        with Meter() as meter:
            Script(job, folder, meter=meter).run()
        return meter.steps

    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(DEEPSPEED, work, job.config.ranks, plugin)[-1]
