"""The properties that every job must have with the plugin on."""

from ds_gradfix.verify.trial import STOCK

from .engines import DTYPES
from .job import WITHIN_A_STEP
from .models import Network
from .outcome import costs_of, outcome_of
from .strategies import release_is

# How an error that names its cause begins: ours, the script's own, and DeepSpeed's refusals.
_NAMES_THE_CAUSE = (
    "GradfixError",
    "PeerError",
    "NothingToTrain",
    "AssertionError: No inf checks were recorded",  # a GradScaler's step without gradients, in one process too
    "RuntimeError: Loss scaling is required",
    "RuntimeError: Direct calls to tensor.backward() are not supported",
)


def is_unexplained(outcome):
    is_named = outcome.detail.partition(": ")[2].startswith(_NAMES_THE_CAUSE)
    return outcome.result != "right" and not (outcome.result == "error" and is_named)


def _adds_in_fp32_only_when_patched(job):
    return job.config.stage == 2 and job.config.fp32_sums and release_is("<0.19.8")


def _may_round_differently(job):
    """The cases of "Where a job that ran before changes" in docs/limits.md."""
    config = job.config
    use_changes = job.model.route_varies or job.does("freeze", "fail")
    gets_real_fp32_sums = config.precision == "bf16" and job.sums_in_fp32_under_zero1 and not config.offload
    keeps_a_failed_pass = any(each.kind == "fail" and not each.clear for actions in job.steps for each in actions)
    return (
        (config.ranks > 2 and config.stage > 0 and use_changes)
        or (config.stage == 3 and config.micro_batches > 1 and keeps_a_failed_pass)
        or _adds_in_fp32_only_when_patched(job)
        or (gets_real_fp32_sums and release_is(">=0.17.6,<0.18.5"))
    )


def _clipping_hides_a_fault(job):
    """So does Muon, whose update has the same size whatever the gradient's, and the rounding of a weight's decay."""
    plain = job.with_config(clipping=0.0, muon=False, decay=0.0)
    return plain != job and outcome_of(plain, STOCK).result != "right"


def _has_ranks_that_agree(job):
    return job.config.ranks > 1 and job.config.stage > 0 and job.model.route_varies != "rank" and not job.compiled


def _bytes_that_may_wait(job):
    """ZeRO-1/2 ranks agree on a 32nd of the model at a time. On stock an unfinished tile may flush its bucket early."""
    portion = sum(each.numel() for each in Network(job.model, is_reference=True).parameters()) // 32
    elements = portion * (job.config.stage < 3) + job.model.width**2 * (job.model.oddity == "tiles")
    return elements * DTYPES[job.config.precision].itemsize


def _dearer_steps(job, stock_steps, patched_runs):
    """A figure counts at its least, since gloo's threads sometimes free a tensor a little later."""
    found = {}
    for number, (stock, *runs) in enumerate(zip(stock_steps, *patched_runs)):
        stock = {**stock, "peak": stock.get("peak", 0) + _bytes_that_may_wait(job)}
        both = {name: (stock.get(name, 0), min(run[name] for run in runs)) for name in runs[0]}
        if dearer := {name: pair for name, pair in both.items() if pair[1] > pair[0]}:
            found[number] = dearer
    return found


def assert_no_dearer(job):
    """Each step holds no more than on stock, sends no more, and overlaps as much.

    An engine's first pass may overlap less under ZeRO-1. One step in which the ranks leave a fixed order may cost
    more too.
    """
    engines = 1 + sum(action.kind in ("resume", "restart") for actions in job.steps for action in actions)
    use_changes = bool(job.model.route_varies or job.does("freeze", "thaw", "fail", "rival"))
    stage = job.config.stage
    first_pass_differs = stage == 1 and job.config.overlap
    allowed = engines * (first_pass_differs + (stage < 3 and use_changes))
    allowed += bool(job.config.hpz and job.config.autocast and job.does("overflow"))  # a skip keeps hpZ's copy
    stock_steps, patched_runs = costs_of(job, STOCK), []
    for _ in range(8):
        patched_runs.append(costs_of(job))
        if len(dearer := _dearer_steps(job, stock_steps, patched_runs)) <= allowed:
            return
    raise AssertionError(f"steps cost more (stock, patched): {dearer}")


def assert_no_harm(job):
    """Returns how the job ended on stock and patched."""
    stock, patched = outcome_of(job, STOCK), outcome_of(job)
    story = f"stock: {stock}\npatched: {patched}\n{patched.output}"
    if " read .grad of " in patched.detail:
        assert job.reads_between_passes, f"it is stopped for a read that leaves no doubt\n{story}"
    elif stock.result == "right":
        assert patched.result == "right", f"a job that was right is not any more\n{story}"
        keeps_bits = patched.digests == stock.digests
        if not (keeps_bits or _may_round_differently(job)):
            assert _clipping_hides_a_fault(job), "a right job changes bits"
            return "wrong within rounding", patched.result
        # A pass that a patch has changed may be cleared later, and clipping may undo a change.
        is_plain = not (job.config.clipping or job.config.muon or job.does(*WITHIN_A_STEP))
        is_plain &= not _adds_in_fp32_only_when_patched(job)
        is_plain &= not (job.config.autocast and job.does("overflow"))  # stock would advance a scheduler
        is_plain &= not any(action.load == "older tag" for actions in job.steps for action in actions)  # drops a step
        assert not (keeps_bits and is_plain and patched.changes), f"no bit has changed, but {patched.changes}"
        if _has_ranks_that_agree(job) and not _adds_in_fp32_only_when_patched(job):
            assert_no_dearer(job)
    elif is_unexplained(patched) and job.compiled:  # much of DeepSpeed does not compile
        assert stock.result == "error", f"the job fails without naming a cause\n{story}"
        assert_no_harm(job._replace(compiled=False))
    else:
        assert not is_unexplained(patched), f"the job fails without naming a cause\n{story}"
    return stock.result, patched.result
