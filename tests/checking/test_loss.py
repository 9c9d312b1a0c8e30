"""The check on the loss, the loop and recomputation: the marks of known faults, and right jobs that look like them."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from checked_engines import engine_for, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_gradfix
from ds_gradfix.checking.judging.loss import SAME_SAMPLES
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, sgd, zero

RANKS, MICRO, WORDS, ROWS, LENGTH = 2, 3, 11, 2, 12


class Words(nn.Module):
    def __init__(self, recompute=None):
        super().__init__()
        self.embed, self.head, self.recompute = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS), recompute
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 8))

    def forward(self, ids, loss=None):
        hidden = self.embed(ids)
        logits = self.head(checkpoint(self.body, hidden, **self.recompute) if self.recompute else self.body(hidden))
        return logits if loss is None else loss(logits)


def batch(turn, rank=None, uneven=True):
    rank = dist.get_rank() if rank is None else rank
    ids = torch.randint(WORDS, (ROWS, LENGTH), generator=torch.Generator().manual_seed(100 * rank + turn))
    return ids, ids.masked_fill(torch.arange(LENGTH) < uneven * (1 + 4 * rank + 2 * (turn % MICRO)), -100)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def counted(engine, turn, ranks=range(RANKS), turns=range(MICRO), factor=1):
    """A mean over the tokens of these ranks and micro-batches, which makes up for the engine's own means."""
    ids, labels = batch(turn)
    count = sum((batch(each, rank)[1] >= 0).sum() for each in turns for rank in ranks)
    return entropy(engine(ids).float(), labels, reduction="sum") / count * len(ranks) * len(turns) * factor


def even(loss):
    """`loss(logits, labels)` on batches that have equal numbers of tokens."""
    return lambda engine, turn: loss(engine(batch(turn)[0]), batch(turn, uneven=False)[1])


def by_hand(logits, labels):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * (labels >= 0)).sum() / (labels >= 0).sum()


def squares(logits, _=None):
    return logits.float().square().mean()


FAULTY = {
    "mean_of_means": (lambda e, n: entropy(e(batch(n)[0]), batch(n)[1]), "mean-of-means", 11 / 3, "each micro-batch"),
    "in_the_model": (
        lambda e, n: e(batch(n)[0], lambda x: entropy(x, batch(n)[1])),
        "mean-of-means",
        11 / 3,
        "each micro",
    ),
    "written_out": (lambda e, n: by_hand(e(batch(n)[0]), batch(n)[1]), "mean-of-means", 11 / 3, "each micro-batch"),
    "for_each_rank": (lambda e, n: counted(e, n, ranks=[dist.get_rank()]), "mean-of-means", 27 / 15, "each rank"),
    "for_each_round": (lambda e, n: counted(e, n, turns=[n]), "mean-of-means", 18 / 10, "each round"),
    "times_the_ranks": (functools.partial(counted, factor=RANKS), "loss-factor", 2, "divide it by the 2 data-parallel"),
    "over_the_ranks": (functools.partial(counted, factor=1 / RANKS), "loss-factor", 1 / 2, "multiply it by the 2 data"),
    "never_divided": (functools.partial(counted, factor=MICRO), "loss-factor", 3, "divide it by the 3 accumulation"),
    "never_divided_with_a_term": (
        even(lambda x, y: (entropy(x, y) + 0.01 * squares(x)) * MICRO),
        "loss-factor",
        3,
        "3 times",
    ),
    "divided_twice": (even(lambda x, y: entropy(x, y) / MICRO), "loss-factor", 1 / 3, "Leave out"),
    "divided_twice_with_a_term": (
        even(lambda x, y: (entropy(x, y) + 0.01 * squares(x)) / MICRO),
        "loss-factor",
        1 / 3,
        "Leave out",
    ),
    "divided_twice_without_tokens": (even(lambda x, y: squares(x) / MICRO), "loss-factor", 1 / 3, "Leave out"),
}
RIGHT = {
    "counted": (counted, True),
    "even": (even(entropy), True),
    "smoothed": (even(functools.partial(entropy, label_smoothing=0.1)), True),
    "classes_second": (even(lambda x, y: F.cross_entropy(x.transpose(1, 2), y)), True),
    "mean_of_three_heads": (even(lambda x, y: (entropy(x, y) + entropy(2 * x, y) + entropy(3 * x, y)) / 3), True),
    "sum_of_two_heads": (even(lambda x, y: entropy(x, y) + entropy(2 * x, y)), False),
    "a_blend": (even(lambda x, y: 0.5 * entropy(x, y) + 0.5 * squares(x)), False),
    "a_coefficient": (even(lambda x, y: 2 * entropy(x, y) + squares(x)), False),
    "a_sum": (even(functools.partial(entropy, reduction="sum")), False),
    "class_weights": (even(lambda x, y: entropy(x.float(), y, weight=torch.arange(1.0, WORDS + 1))), False),
    "distilled": (
        even(lambda x, y: 6 * F.kl_div(x.log_softmax(-1), torch.ones_like(x) / WORDS, reduction="sum") / y.numel()),
        False,
    ),
    "mean_of_three_terms": (even(lambda x, y: (squares(x) + squares(2 * x) + squares(3 * x)) / 3), False),
    "mean_of_three_samples": (even(lambda x, y: x[0, :3, 0].square().sum() / 3), False),
}
SETUPS = [{}, {**zero(2), **BF16}, zero(3)]


def report_on(loss, config=None, model=Words, every=1, steps=1, **options):
    engine = engine_for({"gradient_accumulation_steps": MICRO, **(config or {})}, model)
    check = ds_gradfix.check(engine, steps=steps, **options)
    for turn in range(MICRO * every * steps):
        engine.backward(loss(engine, turn))
        if (turn + 1) % every == 0:
            engine.step()
    return check.report, str(check)


@pytest.mark.parametrize("config", SETUPS, ids=["zero0", "zero2_bf16", "zero3"])
def test_each_fault_is_said_with_its_size_and_remedy(config):
    reports = run(lambda: {name: report_on(case[0], config)[0] for name, case in FAULTY.items()})
    for name, (_, kind, ratio, words) in FAULTY.items():
        found = [(each.of, each.ratio, words in each.cause) for each in reports[name].findings]
        assert found == [(kind, pytest.approx(ratio, rel=0.02), True)], name


@pytest.mark.parametrize("config", SETUPS, ids=["zero0", "zero2_bf16", "zero3"])
def test_right_losses_match_and_only_a_mean_over_tokens_is_vouched_for(config):
    reports = run(lambda: {name: report_on(loss, config)[0] for name, (loss, _) in RIGHT.items()})
    found = {name: (report.verdict, report.loss_is_judged, report.notes) for name, report in reports.items()}
    assert found == {name: ("match", is_judged, []) for name, (_, is_judged) in RIGHT.items()}


def test_a_mismatch_that_is_meant_can_be_accepted():
    loss = FAULTY["mean_of_means"][0]
    (_, text), (report, _) = run(lambda: (report_on(loss), report_on(loss, accept=["mean-of-means"])))
    assert "DS_GRADFIX_CHECK=accept=mean-of-means" in text
    assert (report.verdict, report.loss_is_judged, report.notes) == ("match", False, ["accepted: mean-of-means"])


def test_a_fault_in_the_loss_stops_no_job_by_default():
    def work():
        engine = engine_for({"gradient_accumulation_steps": MICRO, "gradfix": {"check": True}}, Words)
        for turn in range(2 * MICRO):
            engine.backward(counted(engine, turn, factor=MICRO)), engine.step()
        return ds_gradfix.check(engine).verdict, engine.global_steps

    assert run(work) == ("mismatch", 2)


def test_a_loop_that_counts_as_the_engine_does():
    report, _ = run(lambda: report_on(even(entropy), every=MICRO))
    assert [(each.of, each.ratio) for each in report.findings] == [("loop-count", MICRO)]


def test_two_losses_in_each_of_two_micro_batches_are_no_such_loop():
    def work():
        check = ds_gradfix.check(engine := engine_for(model=Words), steps=2)
        for turn in range(4):
            engine.backward(even(entropy)(engine, turn))
            engine.backward(even(squares)(engine, turn))
            engine.step()
        return check.verdict

    assert run(work) == "match"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputation_with_other_dropout_masks(is_reentrant):
    def findings(keeps):
        model = functools.partial(Words, {"use_reentrant": is_reentrant, "preserve_rng_state": keeps})
        return [(each.of, each.parameter) for each in report_on(even(entropy), model=model)[0].findings]

    assert run(lambda: (findings(True), findings(False))) == ([], [("recomputation", "body.2")])


def test_selective_checkpointing_does_not_notice_the_samples():
    from torch.utils import checkpoint as checkpoints

    def save_all():
        return checkpoints.create_selective_checkpoint_contexts(lambda *_, **__: checkpoints.CheckpointPolicy.MUST_SAVE)

    def model():
        words = Words({"use_reentrant": False, "context_fn": save_all})
        words.body[1] = nn.Identity()
        return words

    assert run(lambda: report_on(even(entropy), model=model)[0].verdict, ranks=1) == "match"


def test_replicas_that_read_the_same_samples_get_a_note():
    report, text = run(lambda: report_on(lambda e, n: entropy(e(batch(n, 0)[0]), batch(n, 0, False)[1])))
    assert (report.verdict, report.notes) == ("match", [SAME_SAMPLES]) and f"note: {SAME_SAMPLES}" in text


@pytest.mark.parametrize(
    ("uneven", "divisor", "kinds"), [(False, 1, []), (True, 1, ["mean-of-means"]), (False, MICRO, ["loss-factor"])]
)
def test_a_pipeline(uneven, divisor, kinds):
    def work():
        import deepspeed

        deepspeed.init_distributed("gloo")
        layers = [nn.Embedding(WORDS, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, WORDS)]
        model = deepspeed.PipelineModule(
            layers, 2, loss_fn=lambda x, y: entropy(x, y) / divisor, partition_method="uniform"
        )
        engine = engine_for(
            {"gradient_accumulation_steps": MICRO, "train_micro_batch_size_per_gpu": ROWS}, lambda: model, sgd
        )
        check = ds_gradfix.check(engine, steps=1)
        engine.train_batch(batch(turn, 0, uneven) for turn in range(MICRO))
        return [each.of for each in check.findings], check.report.loss_is_judged

    assert run(work) == (kinds, not kinds)
