"""The time of a patched step of DeepSpeed's data-parallel engine, as a ratio to stock's in the same run.

A patched engine and two stock ones take turns on the same gloo ranks, so that a change in the machine's speed hits them
alike. A ratio is the median over all rounds. The second stock engine is a control: its ratio shows the noise.

Two jobs enable zero-stage3-diverging-ranks. In `zero3_serving` the ranks agree. In `zero3_diverged` only rank 0 of the
patched engine runs the first layer, while every rank of the stock ones does, as it would on a dummy input.

The check's columns come from one patched engine, which takes six steps without `ds_gradfix.check` and six with it.
There a step lasts until its slowest rank is done. The check ends in a collective, where a rank waits for its peers;
without the check it would wait for them in the next step, behind the barrier that parts the steps here.
"""

import argparse
import functools
import itertools
import operator
import os
import statistics
import time

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import start_engine, weights_of, zero
from ds_gradfix.verify.trial import on_ranks, preload

STEPS, ACCUMULATION = 2, 2
FIRST_STEPS, EVERY = 3, 6  # of the check: steps 1 to 3 and 6 are checked
ROUNDS_A_LAUNCH = 4  # of the check: the state of the heap biases all rounds of the same ranks alike
CONTENDERS = ("stock", "patched", "control")
SIZES = {"reduce_bucket_size": 500_000, "allgather_bucket_size": 500_000}
JOBS = {
    "zero0": {},
    "zero1": zero(1, **SIZES),
    "zero2": zero(2, **SIZES),
    "zero2_offload": zero(2, offload=True, **SIZES),
    "zero3": zero(3, stage3_param_persistence_threshold=1000, **SIZES),
}
SERVING = ("zero3_serving", "zero3_diverged")
JOBS.update(dict.fromkeys(SERVING, JOBS["zero3"]))


class Encoder(torch.nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        layer = functools.partial(torch.nn.TransformerEncoderLayer, width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.layers = torch.nn.Sequential(*(layer() for _ in range(layers)))
        self.skips_first = False

    def forward(self, x):
        layers = self.layers[1:] if self.skips_first else self.layers
        return (layers(x) - x.flip(1)).square().mean()


def switch_to(contender, job):
    enable = ["zero-stage3-diverging-ranks"] if job in SERVING else []
    ds_gradfix.apply(enable=enable) if contender == "patched" else ds_gradfix.revert()


def new_engine(contender, job, options):
    switch_to(contender, job)
    torch.manual_seed(0)
    model = Encoder(options.layers, options.width)
    model.skips_first = (contender, job) == ("patched", "zero3_diverged") and torch.distributed.get_rank() > 0
    return start_engine(model, {**JOBS[job], "gradient_accumulation_steps": ACCUMULATION}, torch.optim.AdamW)


def new_batches(options):
    torch.manual_seed(1 + torch.distributed.get_rank())
    return torch.randn(ACCUMULATION, 1, options.tokens, options.width)


def step_seconds(engine, batches):
    torch.distributed.barrier()
    started = time.perf_counter()
    for batch in batches:
        engine.backward(engine(batch))
        engine.step()
    return time.perf_counter() - started


def take_turns(job, options, order, device):
    """Each contender's step time in each round, and whether all end with the same weights."""
    engines, seconds = {}, {contender: [] for contender in order}
    for contender in order:
        engines[contender] = new_engine(contender, job, options)
    batches = new_batches(options)
    for _ in range(options.rounds):
        for contender, engine in engines.items():
            switch_to(contender, job)
            seconds[contender].append(min(step_seconds(engine, batches) for _ in range(STEPS)))
    weights = set()
    for contender, engine in engines.items():
        switch_to(contender, job)
        weights.add(b"".join(weight.numpy().tobytes() for weight in weights_of(engine)))
    return seconds, len(weights) == 1


def rounds_a_step(job, options, device):
    """Of zero-stage3-diverging-ranks, once DeepSpeed has recorded the order of modules."""
    engine, batches, counts = new_engine("patched", job, options), new_batches(options), []
    from ds_gradfix.fixes.deepspeed.stage3.diverging_ranks.team import current_team

    for _ in range(4):
        step_seconds(engine, batches)
        counts.append(current_team().channel.rounds)
    return counts[-1] - counts[-2] - 1  # the last is for the benchmark's barrier


def of_slowest_rank(seconds):
    longest = torch.tensor(seconds, dtype=torch.float64)
    torch.distributed.all_reduce(longest, torch.distributed.ReduceOp.MAX)
    return longest.tolist()


def check_in_turns(job, options, device):
    """For each round: the time of each step under the check, as a ratio to a step without it."""
    engine, batches, ratios = new_engine("patched", job, options), new_batches(options), []

    def some_steps():
        return of_slowest_rank([step_seconds(engine, batches) for _ in range(EVERY)])

    some_steps()  # the optimizer makes its states
    for _ in range(min(options.rounds, ROUNDS_A_LAUNCH)):
        plain = some_steps()
        check = ds_gradfix.check(engine, steps=FIRST_STEPS, every=EVERY)
        ratios.append(list(map(operator.truediv, some_steps(), plain)))
        check.finish()
        assert (check.verdict, len(check.report.steps)) == ("match", FIRST_STEPS + 1), str(check)
    return ratios


def check_columns(name, options):
    work, launches = functools.partial(check_in_turns, name, options), max(1, options.rounds // ROUNDS_A_LAUNCH)
    rounds = [ratios for _ in range(launches) for ratios in on_ranks(DEEPSPEED, work, options.ranks, limit=600)[0]]
    # Medians first: noise skews a ratio upward, so an average of several would exceed 1 even with no check.
    first, *early, between, before, later = map(statistics.median, zip(*rounds))
    # The step before a checked one puts the hooks on, which is the checked one's cost.
    return " | ".join(f"{ratio:.3f}" for ratio in (statistics.mean([*early, before + later - 1]), first, between))


def patch_columns(name, options):
    # New ranks for each order, since an engine's place in memory and in the round both bias its time.
    runs = [
        on_ranks(DEEPSPEED, functools.partial(take_turns, name, options, order), options.ranks, limit=600)[0]
        for order in itertools.permutations(CONTENDERS)
    ]
    stock, *others = ([step for seconds, _ in runs for step in seconds[contender]] for contender in CONTENDERS)
    ratios = " | ".join(f"{statistics.median(map(operator.truediv, other, stock)):.3f}" for other in others)
    weights = "bit-identical" if all(same for _, same in runs) else "differ: a patch corrects this job"
    if name in SERVING:
        rounds = on_ranks(DEEPSPEED, functools.partial(rounds_a_step, name, options), options.ranks, limit=600)[0]
        weights = f"{'differ, as the routes do' if name == 'zero3_diverged' else weights}; {rounds} rounds a step"
    return f"{1000 * statistics.median(stock):.0f} ms | {ratios} | {weights}"


COLUMNS = {
    "patches": (("Stock step", "Patched, of stock", "Control, of stock", "Weights"), patch_columns),
    "check": (("Checked step", "First checked step", "Between checks"), check_columns),
}


def positive(text):
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, action="append", help="may be repeated; the default is all")
    parser.add_argument("--only", choices=COLUMNS, help="measure only these columns")
    parser.add_argument("--rounds", type=positive, default=20, help="in all for the check; else for each order")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--width", type=positive, default=256, help="a multiple of 4")
    parser.add_argument("--tokens", type=positive, default=256, help="in a micro-batch")
    options = parser.parse_args()
    if options.width % 4:
        parser.error("--width must be a multiple of 4, the number of attention heads")
    preload(DEEPSPEED)
    print(f"deepspeed {installed_version(DEEPSPEED)}, torch {torch.__version__}, {options.ranks} gloo ranks")
    chosen = [columns for name, columns in COLUMNS.items() if options.only in (None, name)]
    titles = ["Job", *(title for titles, _ in chosen for title in titles)]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in options.job or JOBS:
        print(f"| `{name}` | {' | '.join(measure(name, options) for _, measure in chosen)} |", flush=True)


if __name__ == "__main__":
    main()
