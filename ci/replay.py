"""Show that a change to the source leaves generated jobs as they were: their weights, collectives, errors and log.

    python ci/replay.py record before.jsonl     # on the old source
    python ci/replay.py compare before.jsonl    # on the new one

Both use the DeepSpeed that Python finds, and need `tests` on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
from pathlib import Path

from jobs.job import Job
from jobs.strategies import ENTROPY, job_from
from jobs.trace import trace_of


def job_number(number: int) -> Job:
    return job_from(random.Random(number).randbytes(ENTROPY))


def record(path: Path, count: int) -> int:
    with path.open("w", buffering=1) as file:
        for number in range(count):
            print(json.dumps(trace_of(job_number(number))), file=file)
    return 0


def compare(path: Path, numbers: list[int]) -> int:
    recorded = [json.loads(line) for line in path.read_text().splitlines()]
    numbers, differing = numbers or list(range(len(recorded))), 0
    for number in numbers:
        before, now = recorded[number], trace_of(job_number(number))
        if now != before:
            differing += 1
            print(f"job {number}: {job_number(number)}")
            for key in (key for key in {**before, **now} if before.get(key) != now.get(key)):
                print(f"  {key} before: {before.get(key)}\n  {key} now:    {now.get(key)}", flush=True)
    print(f"{len(numbers) - differing} of {len(numbers)} jobs are as recorded")
    return int(differing > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--count", type=int, default=1000, help="how many jobs to record")
    parser.add_argument("--only", type=int, nargs="+", default=[], help="the numbers of the jobs to compare")
    options = parser.parse_args()
    return record(options.file, options.count) if options.action == "record" else compare(options.file, options.only)


if __name__ == "__main__":
    sys.exit(main())
