"""Draw jobs that the installed release of DeepSpeed accepts."""

from hypothesis import strategies as st

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version, may_hold

from .job import BEFORE_A_MICRO_BATCH, CLEARING, CLEARS, SWAPS, Action, Config, Job, Model

ENTROPY = 120  # bytes, one for each pick


def release_is(releases):
    return may_hold(releases, installed_version(DEEPSPEED))


def config_from(pick):
    stage = pick(2, 2, 1, 1, 3, 3, 0)
    precision = pick("fp32", "fp32", "fp32", "bf16", "bf16", "fp16", "fp16 dynamic")
    if stage == 0 and precision.startswith("fp16") and release_is("<0.16.8"):
        precision = "bf16"  # on the CPU these releases cannot reduce fp16
    ranks = pick(1, 1, 1, 2, 2, 2, 2, 3)
    tensor_parallel = ranks == 2 and pick(*[False] * 5, True)
    reduce_scatter = pick(True, True, True, False)
    has_muon = (release_is(">=0.18.9") and not reduce_scatter) if stage == 3 else release_is(">=0.17.6")
    muon = has_muon and pick(*[False] * 11, True)
    return Config(
        stage=stage,
        ranks=ranks,
        tensor_parallel=tensor_parallel,
        precision=precision,
        fp32_sums=precision != "fp32" and stage > 0 and pick(False, True),
        offload=stage > 0 and pick(False, False, True),
        bucket=pick(1000, 50, 24, 10),
        overlap=pick(False, False, True),
        contiguous=pick(True, True, True, True, False),
        reduce_scatter=reduce_scatter,
        persistent=stage == 3 and pick(False, True),
        clipping=0.0 if tensor_parallel else pick(0.0, 0.0, 0.0, 0.3),
        micro_batches=pick(1, 1, 2, 2, 3),
        autocast=pick("", "", "", "", "bf16", "fp16") if precision == "fp32" and release_is(">=0.17.2") else "",
        predivide=pick(1.0, 1.0, 2.0, 4.0) if stage == 0 or not reduce_scatter else 1.0,
        immediate=precision == "bf16" and pick(False, False, False, True),
        fetch_by_all_reduce=stage == 3 and pick(*[False] * 7, True),
        optimizes_frozen=not muon and pick(False, False, False, True),
        muon=muon,
        edits_gradients=not muon and pick(*[False] * 7, True),
    )


def model_from(pick, config):
    oddities = ["frozen gain", "proxy", "empty", *["tiles"] * release_is(">=0.17.2")]
    oddities += ["sparse"] * 2 * (config.stage == 0 and config.precision == "fp32")
    return Model(
        width=pick(4, 3, 5),
        frozen=pick((), (), (), ("b",), ("stem",), ("c",)),
        tied=pick(False, False, False, True),
        checkpoint=pick("", "", "", "reentrant", "not reentrant"),
        leaf=pick("", "", "", "", "tensor", "tensor", "dict", "never called") if config.stage == 3 else "",
        returns=pick("loss", "loss", "dict", "object"),
        route=pick("abc", "abc", "ab", "ca", "aba"),
        route_varies=pick("", "", "", "micro-batch", "micro-batch" if config.tensor_parallel else "rank"),
        oddity="" if config.muon else pick(*[""] * 10, *oddities),
    )


def action_from(pick, config):
    kinds = ["drop", "drop", "freeze", "freeze", "fail", "fail", "rival", "probe", "poison", "thaw", "clear"]
    kinds += ["evaluate", "stall", "resume", "resume", "restart", "overwrite", *["halve"] * (config.stage > 0)]
    if config.precision == "fp16 dynamic" or config.autocast == "fp16" or (config.precision == "bf16" and config.stage):
        kinds += ["overflow"] * 3  # the configs that skip such a step
    kinds += ["forget", "forget", "regret", "regret"]
    # Without ZeRO, torch's function finds scaled gradients in fp16, and under tensor parallelism one rank's alone.
    is_scaled = config.precision.startswith("fp16") or config.autocast == "fp16"
    kinds += (
        ["clip"]
        * 3
        * (not (config.tensor_parallel or config.muon or config.edits_gradients or (is_scaled and not config.stage)))
    )
    kinds += ["swap", "swap", "noise", "read", "read", "critic", "critic"]
    # On stock too, a pass involves the other ranks as soon as it fills a bucket, or gathers a weight.
    kinds += ["saliency", "embed"] if config.stage < 3 else ["embed"] * (config.persistent > config.tensor_parallel)
    if config.edits_gradients and config.stage and release_is("<0.19.8"):  # later releases skip the step
        kinds += ["spoil"] * 12 * (config.precision == "fp32" and not (config.autocast or config.clipping))
    kind = pick(*kinds)
    if kind == "saliency" and config.bucket < 1000 and (config.stage == 2 or config.overlap):
        kind = "probe"
    if kind in ("swap", "noise"):
        ways = SWAPS[:-1] if config.stage == 3 else SWAPS  # where ZeRO-3 keeps the weights is its own affair
        return Action(kind, swap=pick(*ways), saves=pick(True, False), alone=config.stage < 3 and pick(False, True))
    if kind in ("critic", "read"):
        before = pick(*range(config.micro_batches))
        return Action(kind, before=before, accumulation=pick(1, 2, 3, 4), is_frozen=pick(False, True))
    # With offload, the inner optimizer's zero_grad would take away the host's buffer.
    clears = [way for way in CLEARS if not (way == "inner optimizer" and config.offload)]
    if kind in ("forget", "regret"):
        return Action(kind, clear=pick(*clears[:-1]))
    return Action(
        kind,
        layer=pick("a", "b", "head") if kind in ("freeze", "thaw", "fail", "overwrite") else "a",
        clear=pick(*clears, *[""] * 3 * (kind == "fail")) if kind in (*CLEARING, "clear") else "engine",
        before=pick(0, 0, config.micro_batches - 1) if kind in BEFORE_A_MICRO_BATCH else 0,
        load=pick("all", "all", "module only", "no states", "older tag") if kind == "resume" else "all",
    )


def in_parallel_form(job, pick):
    """A third of the jobs get hpZ, sequence parallelism, experts or AutoTP, less what DeepSpeed forbids there."""
    stage = job.config.stage
    forms = ["hpz"] if stage == 3 else ["experts", *["autotp"] * release_is(">=0.16.4")]
    # Before 0.20.2 ZeRO-3 averages over a sequence's ranks, on which trainers rely.
    forms += ["sequence"] * release_is(">=0.20.2" if stage == 3 else ">=0.17.0")
    form = pick(*[""] * 2 * len(forms), *forms)
    if not form:
        return job
    # DeepSpeed keeps these forms' process groups in globals, which a restart leaves stale and all engines share.
    left_out = ("restart", "critic") if form == "experts" else ("restart", "rival", "critic")
    left_out += ("saliency", "clip") * (form in ("experts", "autotp"))  # whose layer has collectives
    job = job.with_actions(lambda action: Action("evaluate") if action.kind in left_out else action)
    if form in ("hpz", "sequence"):
        return job.with_config(hpz=form == "hpz", sequence_parallel=form == "sequence")
    if form == "experts" and stage > 0:
        job = job.with_config(reduce_scatter=True, predivide=1.0, contiguous=job.config.contiguous or stage == 2)
    if form == "autotp" and job.config.autocast:  # the split layer rounds otherwise than the whole, too much so in bf16
        job = job.with_config(autocast="fp16")
    # The layer has collectives of its own in backward, so the ranks must reach it after the same buckets.
    return job.with_model(spread=form, route_varies=job.model.route_varies and "micro-batch")


def job_from(entropy):
    remaining = iter(entropy)

    def pick(*choices):
        """Shrinks towards the first. Repeating a choice makes it likelier."""
        return choices[next(remaining) % len(choices)]

    config = config_from(pick)
    loops = [*["engine"] * 5, "trainer", "trainer", "by hand", "forwards first", "twice"]
    loop = pick(*loops, *["direct", "direct", "direct", "bare"] * (config.stage > 0 and release_is(">=0.18.3")))
    steps = [tuple(action_from(pick, config) for _ in range(pick(0, 0, 0, 1, 1, 2))) for _ in range(3)]
    ignores_clears = config.stage >= 2 and loop in ("engine", "trainer", "direct", "bare")
    job = Job(
        config,
        model_from(pick, config),
        (*steps, ()),  # a last plain step shows what the others have left behind
        loop,
        idle_clear=pick(*[""] * 6, "engine", "module", "hand") if ignores_clears else "",
        seed=pick(*range(100)),
        compiled=pick(*[False] * 127, True),  # it takes many times as long
    )
    if loop == "bare":  # which leaves out the engine's autocast
        # Once a script trains in this way, a saliency map's pass is the engine's too, and involves every rank.
        job = job.with_config(autocast="").with_actions(
            lambda each: Action("evaluate") if each.kind in ("overflow", "saliency") else each
        )
    if loop in ("direct", "bare") or config.tensor_parallel:
        job = job.with_actions(lambda action: Action("evaluate") if action.kind == "critic" else action)
    is_plain_pair = config.ranks == 2 and not (config.tensor_parallel or config.muon)
    job = without_clashes(in_parallel_form(job, pick) if is_plain_pair else job)
    # A pass that is cleared from `.grad` counts as having reached its parameters, as if they had been zeroed in place.
    may_decay = not (config.muon or config.edits_gradients or job.model.oddity == "sparse" or job.idle_clear)
    may_decay &= not job.does(*CLEARING, "forget", "regret")
    return job.with_config(decay=pick(0.0, 0.25)) if may_decay else job


def without_clashes(job):
    left_out = ("forget", "regret") * bool(job.idle_clear) + ("clip",) * (job.model.oddity == "sparse")
    job = job._replace(steps=tuple(_one_edit_of_gradients(actions) for actions in job.steps))
    job = job.with_actions(lambda action: Action("evaluate") if action.kind in left_out else action)
    reduces_in_hooks = job.config.stage == 2 or (job.config.stage == 1 and job.config.overlap)
    if release_is("<0.18.3") and job.does("probe") and reduces_in_hooks and job.model.route_varies == "rank":
        return job.with_model(route_varies="micro-batch")  # no engine of these releases ends such a pass
    return job


def _one_edit_of_gradients(actions):
    edits = [action for action in actions if action.kind in ("halve", "clip", "regret")]
    return actions[:1] if len(edits) > 1 else actions


def jobs():
    """One draw for the whole job. Given many draws, Hypothesis spends most of its runs on near copies of a few jobs."""
    return st.binary(min_size=ENTROPY, max_size=ENTROPY).map(job_from)
