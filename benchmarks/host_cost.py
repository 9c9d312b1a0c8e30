"""What a patched job costs the host, over what a stock one does, on the second of two gloo ranks.

All figures but CPU time are counts, which a machine's load does not move. The step is the first after the default
check has ended. CPU time is that of the rank's own thread, at its least in three launches of five steps.
"""

import argparse
import collections
import functools
import gc
import importlib
import itertools
import os
import tempfile

import torch
import torch.distributed as dist
from host_jobs import JOBS
from host_meter import calls, cpu_time, torch_work

from ds_gradfix.verify.trial import STOCK, Plugin, on_ranks, preload

AS_USERS_HAVE_IT = Plugin(checks=True)
EARLIER_STEPS, TIMED_STEPS, TIMED_LAUNCHES = 4, 5, 3
FIGURES = ("calls", "operators", "waits", "sent", "peak", "CPU")


def through_its_life(name, scale, phases, meter, folder, device):
    torch.manual_seed(0)
    job = JOBS[name].build(scale)
    found = {"start": meter(job.start) if "start" in phases else job.start()}
    for _ in range(EARLIER_STEPS):
        job.step()
    steps = [meter(job.step) for _ in range(TIMED_STEPS if meter is cpu_time else 1)]
    found["step"] = min(steps, key=lambda step: step.get("CPU", 0))
    for phase in ("save", "load") if {"save", "load"} & set(phases) and hasattr(job, "save") else ():
        found[phase] = meter(functools.partial(getattr(job, phase), folder))
    return {phase: found[phase] for phase in phases if phase in found}


def as_one_of(ranks, work, device):
    """On torch's fake backend, whose collectives do nothing, one process stands for a rank of a large job."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    os.environ["WORLD_SIZE"] = str(ranks)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    return work(device)


def launch(name, plugin, meter, options):
    with tempfile.TemporaryDirectory() as folder:
        work = functools.partial(through_its_life, name, options.scale, options.phases, meter, folder)
        work, ranks = (functools.partial(as_one_of, options.ranks, work), 1) if options.ranks else (work, 2)
        return on_ranks(JOBS[name].framework, work, ranks, plugin, limit=900)[-1]


def measured(name, options):
    """Stock's and the patched job's figures, by phase. They take turns, so that a change in speed hits them alike."""
    found = {plugin: collections.defaultdict(dict) for plugin in (STOCK, AS_USERS_HAVE_IT)}
    for meter, plugin in itertools.product((calls, torch_work, *[cpu_time] * TIMED_LAUNCHES), found):
        for phase, figures in launch(name, plugin, meter, options).items():
            least = found[plugin][phase]
            least.update({figure: min(value, least.get(figure, value)) for figure, value in figures.items()})
    return found.values()


def cell(figure, patched, stock):
    ours, theirs = patched.get(figure, 0), stock.get(figure, 0)
    return f"{ours} / {theirs}" if figure == "waits" or not theirs else f"{ours / theirs:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--scale", type=int, default=1, help="times the layers or the experts")
    parser.add_argument("--phases", nargs="+", default=["step"], choices=("start", "step", "save", "load"))
    parser.add_argument("--ranks", type=int, help="simulate this many, for a step without experts or stages")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    for name in options.jobs:
        preload(JOBS[name].framework)
    for module in ("peft", "transformers.models.llama.modeling_llama", "transformers.models.t5.modeling_t5"):
        importlib.import_module(module)
    gc.freeze()
    print("| Job | Phase |", " | ".join(FIGURES), "|\n" + "|---" * (2 + len(FIGURES)) + "|")
    for name in options.jobs:
        stock, patched = measured(name, options)
        for phase in stock:
            cells = (cell(figure, patched[phase], stock[phase]) for figure in FIGURES)
            print(f"| `{name}` | {phase} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
