"""Faults that stock DeepSpeed has and no patch mends yet. docs/limits.md lists them for users."""

from typing import Callable, NamedTuple

from .job import Action, Config, Job, Model
from .strategies import release_is


class KnownFault(NamedTuple):
    name: str
    releases: str
    avoided_in: Callable  # the same job, except that it keeps clear of the fault
    example: Job  # fails on stock, and is wrong or hangs patched


def _clearing_on_the_engine(job, instead_of):
    return job.with_actions(lambda action: action._replace(clear="engine") if action.clear == instead_of else action)


def _without_an_unseen_inner_clear(job):
    gradients_rest_in_grad = job.config.stage == 1 or (job.config.stage == 0 and job.config.precision != "fp32")
    return _clearing_on_the_engine(job, "inner optimizer") if gradients_rest_in_grad else job


def _has_bf16_optimizer(job):
    config = job.config
    return config.precision == "bf16" and (
        (job.sums_in_fp32_under_zero1 and not config.offload) or (config.stage == 0 and release_is("<0.17.6"))
    )


def _with_one_gradient_a_pass(job):
    is_exposed = _has_bf16_optimizer(job) and job.model.checkpoint == "reentrant"
    return job.with_model(checkpoint="not reentrant") if is_exposed else job


def _with_finished_passes(job):
    has_bf16_optimizer = _has_bf16_optimizer(job)
    if not (has_bf16_optimizer or job.sums_in_fp32_under_zero1):
        return job
    unfinished = ["fail"] * has_bf16_optimizer + ["probe", "rival"] * release_is("<0.18.3")
    unfinished += ["rival"] * (job.model.returns == "object")
    return job.with_actions(lambda action: Action("drop") if action.kind in unfinished else action)


def _with_clears_at_the_boundary(job):
    if job.loop != "trainer" or not (job.config.stage >= 2 or job.config.fp32_sums):
        return job
    return job.with_actions(lambda action: action._replace(before=0) if action.kind in ("rival", "probe") else action)


def _with_one_route_in_unnoticed_passes(job):
    reduces_in_hooks = job.config.stage == 2 or (job.config.stage == 1 and job.config.overlap)
    is_exposed = job.does("rival", "probe") and reduces_in_hooks and job.model.route_varies == "rank"
    return job.with_model(route_varies="micro-batch") if is_exposed else job


KNOWN_FAULTS = [
    KnownFault(
        "ZeRO-2 ranks that use different parameters in a pass that the engine does not notice fall out of step",
        "<0.18.3",
        _with_one_route_in_unnoticed_passes,
        Job(
            Config(stage=2, ranks=3, precision="bf16", bucket=24, micro_batches=2),
            Model(frozen=("c",), checkpoint="reentrant", route="ca", route_varies="rank"),
            steps=((Action("probe", clear="optimizer"),), (Action("rival", before=1),)),
            seed=17,
        ),
    ),
    KnownFault(
        "BF16_Optimizer counts a gradient again when another reentrant checkpoint adds to it",
        ">=0.16.5,<0.17.1",  # where immediate_grad_update is the default
        _with_one_gradient_a_pass,
        Job(Config(stage=0, precision="bf16"), Model(checkpoint="reentrant", route="aba")),
    ),
    KnownFault(
        "after set_gradient_accumulation_boundary(False), zero_grad does not reach ZeRO's sums",
        ">=0.18.3",  # before that, the only passes that end there are the micro-batches themselves
        _with_clears_at_the_boundary,
        Job(Config(stage=2, micro_batches=2), steps=((Action("rival", before=1),),), loop="trainer"),
    ),
    KnownFault(
        "with fp32 sums and without ZeRO-2/3, zero_grad misses a pass that the engine did not finish",
        "",
        _with_finished_passes,
        Job(Config(1, precision="fp16", fp32_sums=True), Model(returns="object"), ((Action("rival"),),)),
    ),
    KnownFault(
        "ZeRO-1 with fp32 sums miscounts two backward calls that have no forward call between them",
        ">=0.19.8",
        lambda job: (
            job._replace(loop="by hand") if job.sums_in_fp32_under_zero1 and job.loop == "forwards first" else job
        ),
        Job(Config(1, ranks=2, precision="fp16", fp32_sums=True, micro_batches=2), loop="forwards first"),
    ),
    KnownFault(
        "a loop that clears only the gradients that are not None does not reach ZeRO's sums",
        "",
        lambda job: (
            _clearing_on_the_engine(job, "hand if present")
            if job.config.stage or job.config.precision == "bf16"
            else job
        ),
        Job(Config(stage=3, micro_batches=2), steps=((Action("drop", clear="hand if present"),),)),
    ),
    KnownFault(
        "zero_grad on the optimizer that DeepSpeed has wrapped does not reach the gradients that are still in .grad",
        "",
        _without_an_unseen_inner_clear,
        Job(Config(stage=1, micro_batches=2), steps=((Action("drop", clear="inner optimizer"),),)),
    ),
]


def avoiding_known_faults(job):
    for fault in KNOWN_FAULTS:
        job = fault.avoided_in(job) if release_is(fault.releases) else job
    return job
