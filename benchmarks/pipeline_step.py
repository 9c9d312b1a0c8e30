"""Time a pipeline step on two CPU ranks: patched DeepSpeed beside stock and torch.distributed.pipelining.

The contenders take turns, and each figure is the fastest step seen, which a noisy machine disturbs least.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import importlib
import time
from typing import Any, Callable

import torch
import torch.distributed as dist
from pipeline_workloads import MICRO_BATCH, WORKLOADS, Workload
from torch import nn

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

Step = Callable[[], Any]
STEPS = 8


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


def fastest(step: Step) -> float:
    times = []
    for _ in range(STEPS):
        dist.barrier()
        start = time.perf_counter()
        step()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return min(times)


def traffic(step: Step) -> tuple[int, int]:
    """The point-to-point messages and bytes that this rank sends in a step, once it is under way."""
    step()
    sizes: list[int] = []

    def counted(send: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        sizes.append(tensor.numel() * tensor.element_size())
        return send(tensor, *args, **kwargs)

    dist.send, dist.isend = functools.partial(counted, dist.send), functools.partial(counted, dist.isend)
    step()
    return len(sizes), sum(sizes)


def peak_memory(step: Step) -> int:
    """How far this rank's resident memory rises above where it stood before the first step."""

    def kilobytes(field: str) -> int:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    # A fixed threshold makes glibc return each freed tensor at once, so that resident memory is memory in use.
    ctypes.CDLL(None).mallopt(-3, 1 << 14)
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = kilobytes("VmRSS")
    for _ in range(3):
        step()
    return (kilobytes("VmHWM") - before) * 1024


def measure(meter: Callable[[Step], Any], contender: str, workload: Workload) -> list[Any]:
    def work(device: torch.device) -> Any:
        return meter(torch_step(workload) if contender == "torch" else deepspeed_step(workload, contender == "stock"))

    return on_ranks(DEEPSPEED, work, 2, PATCHED if contender == "patched" else STOCK)


def best_times(workload: Workload, contenders: list[str], rounds: int) -> list[float]:
    times = [[max(measure(fastest, contender, workload)) for contender in contenders] for _ in range(rounds)]
    return [min(column) for column in zip(*times)]


def report_times(names: list[str], rounds: int) -> None:
    print("| Workload | Patched step | Of stock | Of torch pipelining |\n|---|---|---|---|")
    for name in names:
        patched, stock, rival = best_times(WORKLOADS[name], ["patched", "stock", "torch"], rounds)
        print(f"| `{name}` | {1e3 * patched:.1f} ms | {patched / stock:.2f} | {patched / rival:.2f} |", flush=True)


def report_costs(names: list[str]) -> None:
    print("\nEach cell is patched / stock, for one step.\n")
    print("| Workload | Messages | KiB onward | KiB back | Peak MiB, first stage | Peak MiB, last stage |")
    print("|---|---|---|---|---|---|")
    for name in names:
        columns = []
        for contender in ("patched", "stock"):
            (forward, onward), (backward, back) = measure(traffic, contender, WORKLOADS[name])
            peaks = [f"{peak / 2**20:.1f}" for peak in measure(peak_memory, contender, WORKLOADS[name])]
            columns.append([forward + backward, onward >> 10, back >> 10, *peaks])
        print(f"| `{name}` | " + " | ".join(f"{ours} / {theirs}" for ours, theirs in zip(*columns)) + " |", flush=True)


def report_growth(rounds: int) -> None:
    print("\n| Ten times the | Patched step time | Bytes sent |\n|---|---|---|")
    base = WORKLOADS["tiny"]._replace(extra_tensors=10)
    workloads = {field: base._replace(**{field: 10 * getattr(base, field)}) for field in GROWN}
    base_time, base_bytes = best_times(base, ["patched"], rounds)[0], sent_bytes(base)
    for field, workload in workloads.items():
        ratios = best_times(workload, ["patched"], rounds)[0] / base_time, sent_bytes(workload) / base_bytes
        print(f"| {GROWN[field]} | {ratios[0]:.1f} times | {ratios[1]:.1f} times |", flush=True)


GROWN = {"micro_batches": "micro-batches", "extra_tensors": "tensors", "length": "length"}


def sent_bytes(workload: Workload) -> int:
    return sum(size for _, size in measure(traffic, "patched", workload))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    importlib.import_module("torch.distributed.pipelining")
    report_times(options.workloads, options.rounds)
    report_costs(options.workloads)
    report_growth(options.rounds)
