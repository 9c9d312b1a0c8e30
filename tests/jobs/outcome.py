"""Run a job on real ranks, and say how it ended."""

import tempfile
from typing import NamedTuple

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.ranks import RanksCrashed, RanksHung
from ds_gradfix.verify.trial import PATCHED, on_ranks

from .script import Script


class Outcome(NamedTuple):
    result: str  # right, wrong (in silence), error or hang
    detail: str = ""
    digests: tuple = ()
    output: str = ""

    def __str__(self):
        return f"{self.result} {self.detail}"


def outcome_of(job, plugin=PATCHED):
    with tempfile.TemporaryDirectory() as folder:
        try:
            results = on_ranks(DEEPSPEED, lambda device: Script(job, folder).run(), job.config.ranks, plugin)
        except RanksHung as failure:
            return Outcome("hang", str(failure), output=failure.output)
        except RanksCrashed as failure:
            return Outcome("error", str(failure), output=failure.output)
    wrong, digests = zip(*results)
    return Outcome("wrong", wrong[0]) if wrong[0] else Outcome("right", digests=digests)
