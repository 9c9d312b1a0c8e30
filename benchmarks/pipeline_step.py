"""Time a pipeline step on two CPU ranks: patched DeepSpeed beside stock and torch.distributed.pipelining.

The contenders take turns on the same two ranks, so that a change in the machine's speed hits them alike. A ratio is the
median over the rounds, with the middle half of the rounds in brackets.
The patched step sends its tensors as it would a GPU's.
"""

from __future__ import annotations

import argparse
import cProfile
import ctypes
import functools
import importlib
import operator
import pstats
import statistics
import time
from typing import Any, Callable

import torch
import torch.distributed as dist
from pipeline_workloads import MICRO_BATCH, WORKLOADS, Workload
from torch import nn

import ds_gradfix
from ds_gradfix.boundary.transport import DistributedTransport
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

Step = Callable[[], Any]
STEPS, FEWEST_ROUNDS, PROFILED_STEPS, MEMORY_RUNS = 3, 4, 100, 7
PARTS = {
    "/ds_gradfix/": "ds_gradfix's Python",
    "/deepspeed/": "The framework's Python",
    "/pipelining/": "The framework's Python",
    "c10d.wait": "Waiting for the other stage",
    "c10d": "gloo's calls",
    "": "The model, autograd and the optimizer",
}


def deepspeed_step(workload: Workload, workaround: bool) -> Step:
    import deepspeed

    stages, ids, targets = workload.build(workaround)
    module = deepspeed.PipelineModule(stages, 2, loss_fn=nn.functional.mse_loss, partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_accumulation_steps": workload.micro_batches,
        "gradient_clipping": 0,
        "steps_per_print": 10**6,
    }
    engine, *_ = deepspeed.initialize(model=module, optimizer=torch.optim.SGD(module.parameters(), 1e-3), config=config)
    return lambda: engine.train_batch(zip(ids.split(MICRO_BATCH), targets.split(MICRO_BATCH)))


class Unpacked(nn.Sequential):
    def forward(self, *stream: torch.Tensor) -> Any:
        return super().forward(stream if len(stream) > 1 else stream[0])


def torch_step(workload: Workload) -> Step:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stages, ids, targets = workload.build()
    rank = dist.get_rank()
    stage = PipelineStage(Unpacked(*stages[rank]), rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, workload.micro_batches, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(stages[rank].parameters(), 1e-3)

    def step() -> None:
        schedule.step(target=targets) if rank else schedule.step(ids)
        optimizer.step()
        optimizer.zero_grad()

    return step


def by_the_gpu_route(step: Step) -> Step:
    """The tensors travel behind their frames on the job's own group, as GPU tensors do, instead of inside them."""

    def rerouted() -> None:
        is_on_host, DistributedTransport.is_on_host = DistributedTransport.is_on_host, lambda self, tensor: False
        step()
        DistributedTransport.is_on_host = is_on_host

    return rerouted


def make_step(contender: str, workload: Workload) -> Step:
    if contender == "patched":
        return by_the_gpu_route(deepspeed_step(workload, workaround=False))
    return torch_step(workload) if contender == "torch" else deepspeed_step(workload, workaround=True)


def seconds(step: Step) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start


def take_turns(entries: list[tuple[str, Workload]], duration: float, device: torch.device) -> list[list[float]]:
    """For each round, each entry's fastest step."""

    def switch_to(contender: str) -> None:
        ds_gradfix.apply() if contender == "patched" else ds_gradfix.revert()

    steps = []
    for contender, workload in entries:
        switch_to(contender)
        steps.append(make_step(contender, workload))
    rounds, start, go_on = [], time.monotonic(), torch.tensor(True)
    while go_on:
        rounds.append([])
        for (contender, _), step in zip(entries, steps):
            switch_to(contender)
            step()  # the stages connect anew after a switch
            rounds[-1].append(min(seconds(step) for _ in range(STEPS)))
        go_on = torch.tensor(time.monotonic() - start < duration or len(rounds) < FEWEST_ROUNDS)
        dist.broadcast(go_on, 0)
    return rounds


def ratios(entries: list[tuple[str, Workload]], duration: float) -> tuple[float, list[list[float]]]:
    """The first entry's median time, and the quartiles of its ratio to each of the others."""
    rounds = on_ranks(DEEPSPEED, functools.partial(take_turns, entries, duration), 2, limit=duration + 120)[0]
    first, *others = zip(*rounds)
    return statistics.median(first), [statistics.quantiles(map(operator.truediv, first, other)) for other in others]


def traffic(step: Step) -> tuple[int, int]:
    """The point-to-point messages and bytes that this rank sends in a step, once it is under way."""
    sizes: list[int] = []

    def counted(send: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        sizes.append(tensor.numel() * tensor.element_size())
        return send(tensor, *args, **kwargs)

    dist.send, dist.isend = functools.partial(counted, dist.send), functools.partial(counted, dist.isend)
    send_frame = DistributedTransport.send_frame
    DistributedTransport.send_frame = lambda self, peer, frame: counted(
        functools.partial(send_frame, self, peer), frame
    )
    step()
    sizes.clear()
    step()
    return len(sizes), sum(sizes)


def calls(step: Step) -> int:
    """Of Python's functions and of built-in ones, in a step that is under way."""
    for _ in range(2):
        step()
    profiler = cProfile.Profile()
    profiler.runcall(step)
    return pstats.Stats(profiler).total_calls


def peak_memory(step: Step) -> int:
    """How far this rank's resident memory, without library code, rises above where it stood before the first step."""

    def kilobytes(field: str) -> int:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    # A fixed threshold makes glibc return each freed tensor at once, so that resident memory is memory in use.
    ctypes.CDLL(None).mallopt(-3, 1 << 14)
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = kilobytes("RssAnon")
    for _ in range(3):
        step()
    return (kilobytes("VmHWM") - kilobytes("RssFile") - kilobytes("RssShmem") - before) * 1024


def measure(meter: Callable[[Step], Any], contender: str, workload: Workload) -> list[Any]:
    plugin = PATCHED if contender == "patched" else STOCK
    return on_ranks(DEEPSPEED, lambda device: meter(make_step(contender, workload)), 2, plugin)


def report_times(names: list[str], duration: float) -> None:
    print("| Workload | Patched step | Of stock | Of torch pipelining |\n|---|---|---|---|")
    for name in names:
        entries = [(who, WORKLOADS[name]) for who in ("patched", "stock", "torch")]
        time_taken, quartiles = ratios(entries, duration)
        cells = " | ".join(f"{median:.2f} ({low:.2f} to {high:.2f})" for low, median, high in quartiles)
        print(f"| `{name}` | {1e3 * time_taken:.0f} ms | {cells} |", flush=True)


def report_calls(names: list[str]) -> None:
    print("\n| Workload | Stock | Patched | Torch pipelining |\n|---|---|---|---|")
    for name in names:
        counts = [sum(measure(calls, who, WORKLOADS[name])) for who in ("stock", "patched", "torch")]
        print(f"| `{name}` | " + " | ".join(f"{count:,}" for count in counts) + " |", flush=True)


def report_costs(names: list[str]) -> None:
    print("\nEach cell is patched / stock, for one step.\n")
    print("| Workload | Messages | KiB onward | KiB back | Peak MiB, first stage | Peak MiB, last stage |")
    print("|---|---|---|---|---|---|")
    for name in names:
        columns = []
        for contender in ("patched", "stock"):
            (forward, onward), (backward, back) = measure(traffic, contender, WORKLOADS[name])
            runs = [measure(peak_memory, contender, WORKLOADS[name]) for _ in range(MEMORY_RUNS)]
            peaks = [f"{statistics.median(stage) / 2**20:.1f}" for stage in zip(*runs)]
            columns.append([forward + backward, onward >> 10, back >> 10, *peaks])
        print(f"| `{name}` | " + " | ".join(f"{ours} / {theirs}" for ours, theirs in zip(*columns)) + " |", flush=True)


def profile(step: Step) -> dict[str, float]:
    """Seconds a step, by whose code spends them. The profiler inflates the Python parts."""
    step()
    profiler, parts = cProfile.Profile(), dict.fromkeys(PARTS.values(), 0.0)
    for _ in range(PROFILED_STEPS):
        profiler.runcall(step)
    for (path, _, function), (_, _, own_time, _, _) in pstats.Stats(profiler).stats.items():
        parts[next(part for sign, part in PARTS.items() if sign in path + function)] += own_time / PROFILED_STEPS
    return parts


def report_profile(name: str) -> None:
    print(f"\n| Share of a `{name}` step on the last stage | Patched | Torch pipelining |\n|---|---|---|")
    columns = [measure(profile, contender, WORKLOADS[name])[1] for contender in ("patched", "torch")]
    for part in columns[0]:
        print(f"| {part} | " + " | ".join(f"{column[part] / sum(column.values()):.0%}" for column in columns) + " |")


def report_growth(duration: float) -> None:
    print("\n| Ten times the | Patched step time | Bytes sent |\n|---|---|---|")
    base = WORKLOADS["tiny"]._replace(extra_tensors=10)
    for field, label in {"micro_batches": "micro-batches", "extra_tensors": "tensors", "length": "length"}.items():
        grown = base._replace(**{field: 10 * getattr(base, field)})
        _, [(_, median, _)] = ratios([("patched", grown), ("patched", base)], duration / 5)
        print(f"| {label} | {median:.1f} times | {sent_bytes(grown) / sent_bytes(base):.1f} times |", flush=True)


def sent_bytes(workload: Workload) -> int:
    return sum(size for _, size in measure(traffic, "patched", workload))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=30, help="to spend on timing each workload")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    importlib.import_module("torch.distributed.pipelining")
    report_times(options.workloads, options.seconds)
    report_calls(options.workloads)
    report_costs(options.workloads)
    report_growth(options.seconds)
    report_profile("tiny")
