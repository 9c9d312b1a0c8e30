"""Run a job on the emulated device, and hold what it does there against what stock does."""

import collections
import functools
import importlib
from typing import NamedTuple

import torch
from stand_ins.emulated_cuda import take_findings

from ds_gradfix.fixes import DEEPSPEED, MEGATRON
from ds_gradfix.verify.ranks import RanksFailed
from emulated.ranks import on_emulated_ranks

_ENGINE, _SCHEDULES = "deepspeed.runtime.engine", "megatron.core.pipeline_parallel.schedules"


class Run(NamedTuple):
    results: tuple = ()  # by rank; empty if it crashed or hung
    races: frozenset = frozenset()
    waits: dict = {}  # noqa: RUF012  (for each micro-batch, by place, on the rank that has most)
    failure: str = ""
    output: str = ""


class Watch:
    """Sorts a rank's host waits by the micro-batch that they fall in. Those of the optimizer's step fall in none."""

    def __init__(self, framework):
        self.races, self._steps, self._in_step = set(), [], False
        if framework is DEEPSPEED:
            engine = importlib.import_module(_ENGINE).DeepSpeedEngine
            self._before(engine, "forward", self.begin_micro_batch)
            self._before(engine, "_take_model_step", self.end_step)
        elif framework is MEGATRON:
            self._before(importlib.import_module(_SCHEDULES), "forward_step", self.begin_micro_batch)
            self._before(importlib.import_module("megatron.core.optimizer").ChainedOptimizer, "step", self.end_step)

    @staticmethod
    def _before(owner, name, mark):
        original = getattr(owner, name)

        @functools.wraps(original)
        def marked(*args, **kwargs):
            mark()
            return original(*args, **kwargs)

        setattr(owner, name, marked)

    def _collect(self):
        races, waits = take_findings()
        self.races.update(races)
        if self._in_step:
            self._steps[-1].append(waits)

    def begin_micro_batch(self):
        self._collect()
        if not self._in_step:
            self._steps.append([])
        self._in_step = True

    def end_step(self):
        self._collect()
        self._in_step = False

    def waits_for_each_micro_batch(self):
        """In the last step that has several, by when anything that a patch learns at first has been learnt."""
        micro_batches = next((step for step in reversed(self._steps[1:] or self._steps) if len(step) > 1), [])
        totals = sum(micro_batches, collections.Counter())
        recurring = [place for place in totals if sum(place in waits for waits in micro_batches) > 1]
        return +collections.Counter({place: totals[place] // len(micro_batches) for place in recurring})


def watched(framework, work, world, plugin):
    def on_a_rank(device):
        watch = Watch(framework)
        result = work(device)
        watch.end_step()
        torch.cuda.synchronize()  # which shows what has become of the copies in flight
        watch.end_step()
        return result, watch.races, watch.waits_for_each_micro_batch()

    try:
        results, races, waits = zip(*on_emulated_ranks(framework, on_a_rank, world, plugin))
    except RanksFailed as failure:
        return Run(failure=str(failure), output=failure.output)
    return Run(results, frozenset().union(*races), dict(max(waits, key=lambda each: sum(each.values()))))


def _is_the_plugins(place):
    return " at ds_gradfix/" in place and " at ds_gradfix/verify/" not in place


def _mixes_up_devices(run):
    return "on the same device" in run.failure or "No backend type associated" in run.failure


def harms(stock, patched, stock_is_right, may_wait_in=()):
    """What the patched run does that stock's does not. A wait may move from one place to another."""
    found = sorted(map(str, patched.races - stock.races))
    added = {
        place: count
        for place, count in patched.waits.items()
        if place not in stock.waits and not any(file in place for file in may_wait_in)
        # A faulty run may skip the framework's own waits, along with the work that it loses.
        if stock_is_right or _is_the_plugins(place)
    }
    if sum(added.values()) > sum(count for place, count in stock.waits.items() if place not in patched.waits):
        found.append(f"host waits for each micro-batch: {added}")
    if _mixes_up_devices(patched) and not _mixes_up_devices(stock):
        found.append(f"a device mix-up: {patched.failure}")
    return found
