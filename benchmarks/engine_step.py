"""The time of a patched step of DeepSpeed's data-parallel engine, as a ratio to stock's in the same run.

Stock and patched runs alternate, each on new gloo ranks. The ratio is the median over the pairs of runs, and the
spread is the middle half of the pairs: on a busy machine it shows how little the ratio means.
"""

import argparse
import functools
import hashlib
import os
import statistics
import time

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import start_engine, weights_of, zero
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks, preload

TARGET, WARM_UP_STEPS, TIMED_STEPS, ACCUMULATION, FEWEST_PAIRS = 1.02, 2, 6, 2, 2
SIZES = {"reduce_bucket_size": 500_000, "allgather_bucket_size": 500_000}
JOBS = {
    "zero0": {},
    "zero1": zero(1, **SIZES),
    "zero2": zero(2, **SIZES),
    "zero2_offload": zero(2, offload=True, **SIZES),
    "zero3": zero(3, stage3_param_persistence_threshold=1000, **SIZES),
}


class Encoder(torch.nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        layer = functools.partial(torch.nn.TransformerEncoderLayer, width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.layers = torch.nn.Sequential(*(layer() for _ in range(layers)))

    def forward(self, x):
        return (self.layers(x) - x.flip(1)).square().mean()


def timed_run(config, options, device):
    """This rank's median step time, and a digest of the weights at the end."""
    torch.manual_seed(0)
    model = Encoder(options.layers, options.width)
    engine = start_engine(model, {**config, "gradient_accumulation_steps": ACCUMULATION}, torch.optim.AdamW)
    torch.manual_seed(1 + torch.distributed.get_rank())
    batches, seconds = torch.randn(ACCUMULATION, 1, options.tokens, options.width), []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        started = time.perf_counter()
        for batch in batches:
            engine.backward(engine(batch))
            engine.step()
        seconds.append(time.perf_counter() - started)
    digest = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in weights_of(engine))).hexdigest()
    return statistics.median(seconds[WARM_UP_STEPS:]), digest


def report(name, options):
    work = functools.partial(timed_run, JOBS[name], options)
    seconds, digests = {STOCK: [], PATCHED: []}, set()
    deadline = time.monotonic() + options.seconds
    while len(seconds[STOCK]) < FEWEST_PAIRS or time.monotonic() < deadline:
        for plugin in (STOCK, PATCHED) if len(seconds[STOCK]) % 2 else (PATCHED, STOCK):
            step, digest = on_ranks(DEEPSPEED, work, options.ranks, plugin)[0]
            seconds[plugin].append(step)
            digests.add(digest)
    ratios = [patched / stock for stock, patched in zip(seconds[STOCK], seconds[PATCHED])]
    low, ratio, high = statistics.quantiles(ratios, n=4, method="inclusive")
    stock, patched = (1000 * statistics.median(seconds[plugin]) for plugin in (STOCK, PATCHED))
    weights = "bit-identical" if len(digests) == 1 else "differ: a patch corrects this job"
    print(
        f"{name:<14}{stock:>9.1f}{patched:>11.1f}{ratio:>7.3f}  {low:.3f} to {high:.3f}{len(ratios):>6}  {weights}",
        flush=True,
    )


def positive(text):
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, action="append", help="may be repeated; the default is all")
    parser.add_argument("--seconds", type=positive, default=14, help="how long to spend on each job")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--width", type=positive, default=256, help="a multiple of 4")
    parser.add_argument("--tokens", type=positive, default=256, help="in a micro-batch")
    options = parser.parse_args()
    if options.width % 4:
        parser.error("--width must be a multiple of 4, the number of attention heads")
    preload(DEEPSPEED)
    print(f"deepspeed {installed_version(DEEPSPEED)}, torch {torch.__version__}, {options.ranks} gloo ranks")
    print(f"{'job':<14}{'stock ms':>9}{'patched ms':>11}{'ratio':>7}  {'spread':<14}{'pairs':>6}  weights")
    for name in options.job or JOBS:
        report(name, options)
    print(f"The target is a ratio of at most {TARGET}.")


if __name__ == "__main__":
    main()
