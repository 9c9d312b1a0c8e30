"""All that a patched job does which its user could notice, as plain data."""

import functools
import hashlib
import logging
import re
import tempfile

import torch
import torch.distributed as dist

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.ranks import RanksCrashed, RanksHung
from ds_gradfix.verify.trial import on_ranks

from .script import Script

_COLLECTIVES = [
    "all_reduce",
    "reduce",
    "broadcast",
    "barrier",
    "all_gather",
    "all_gather_into_tensor",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "all_to_all_single",
]
_ACTS_BY_CHANCE = "zero-stage3-gather-wait"
# Which rank speaks first is a matter of timing, and each names its own parameters. Paths differ between runs.
_BY_CHANCE = re.compile(r"[Rr]ank \d+|/\S+|(?<=has written to ).*|(?<= gathers ).*")


def _noting(calls, name, function):
    @functools.wraps(function)
    def collective(*args, **kwargs):
        tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
        calls.append((name, [(each.numel(), each.dtype) for each in tensors]))
        return function(*args, **kwargs)

    return collective


def _run(job, folder):
    lines, calls, handler = [], [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("ds_gradfix").addHandler(handler)
    for name in () if job.compiled else _COLLECTIVES:
        setattr(dist, name, _noting(calls, name, getattr(dist, name)))
    script = Script(job, folder)
    wrong, _ = script.run()
    collectives = f"{len(calls)} {hashlib.sha256(repr(calls).encode()).hexdigest()[:16]}"
    return wrong, script.digest.hexdigest()[:16], collectives, lines, list(ds_gradfix.report())


def trace_of(job):
    with tempfile.TemporaryDirectory() as folder:
        try:
            results = on_ranks(DEEPSPEED, lambda device: _run(job, folder), job.config.ranks)
        except (RanksCrashed, RanksHung) as failure:
            return {"error": _BY_CHANCE.sub("_", str(failure))}
    wrong, weights, collectives, logs, acted = map(list, zip(*results))
    return {
        "wrong": wrong,
        "weights": weights,
        "collectives": collectives,
        "log": sorted(_BY_CHANCE.sub("_", line) for log in logs for line in log),
        "acted": [[name for name in names if name != _ACTS_BY_CHANCE] for names in acted],
    }
