"""How a drawn job meets, and avoids, those of the known faults with no patch that it can express."""

from typing import Callable, NamedTuple

from ds_gradfix.cli.unpatched import UNPATCHED

from .job import Action, Config, Job, Model
from .strategies import release_is


class KnownFault(NamedTuple):
    name: str  # in `UNPATCHED`
    avoided_in: Callable  # the same job, except that it keeps clear of the fault
    example: Job  # fails on stock, and patched too without naming a cause

    @property
    def releases(self):
        return next(known.affected for known in UNPATCHED if known.name == self.name)


def _with_one_route_in_unnoticed_passes(job):
    reduces_in_hooks = job.config.stage == 2 or (job.config.stage == 1 and job.config.overlap)
    is_exposed = job.does("probe") and reduces_in_hooks and job.model.route_varies == "rank"
    return job.with_model(route_varies="micro-batch") if is_exposed else job


def _with_a_gradient_for_every_leaf(job):
    may_have_no_gradient = "stem" in job.model.frozen and job.does("freeze")
    is_exposed = job.model.leaf and may_have_no_gradient and job.model.route_varies == "rank"
    return job.with_model(frozen=()) if is_exposed else job


def _resuming_without_states(job):
    is_exposed = job.model.spread == "experts" and job.config.stage == 0 and job.config.precision == "fp32"
    if not (is_exposed and job.does("resume")):
        return job
    return job.with_actions(lambda action: action._replace(load="no states"))


KNOWN_FAULTS = [
    KnownFault(
        "experts-resume",
        _resuming_without_states,
        Job(Config(stage=0, ranks=2), Model(spread="experts"), steps=((), (Action("resume"),))),
    ),
    KnownFault(
        "leaf-gradient",
        _with_a_gradient_for_every_leaf,
        Job(
            Config(stage=3, ranks=2),
            Model(frozen=("stem",), leaf="tensor", route_varies="rank"),
            steps=((), (Action("freeze"),), (), ()),
            seed=45,
        ),
    ),
    KnownFault(
        "unnoticed-pass",
        _with_one_route_in_unnoticed_passes,
        Job(
            Config(stage=2, ranks=3, precision="bf16", bucket=24, micro_batches=2),
            Model(frozen=("c",), checkpoint="reentrant", route="ca", route_varies="rank"),
            steps=((Action("probe", clear="optimizer"),), (Action("probe", before=1),)),
            seed=17,
        ),
    ),
]


def avoiding_known_faults(job):
    for fault in KNOWN_FAULTS:
        job = fault.avoided_in(job) if release_is(fault.releases) else job
    return job
