"""What `ds-gradfix check` concludes from its two runs."""

import pytest

from ds_gradfix.checking.trial import Status
from ds_gradfix.cli.check.outcome import TrialRun
from ds_gradfix.cli.check.report import as_json, as_text


def run(name, fault="", changed=(), loss_is_judged=True, rank=0):
    check = {
        "id": "engine",
        "verdict": "mismatch" if fault else "match",
        "reason": None,
        "steps": [1],
        "text": ["its line"],
        "findings": [{"of": fault}] * bool(fault),
        "loss_weights": [],
        "deep": None,
        "loss_is_judged": loss_is_judged,
    }
    return TrialRun(name, [Status(rank, 4, [check], {}, list(changed), "")])


@pytest.mark.parametrize(
    ("stock", "patched", "ending"),
    [
        ({}, {}, "With and without the patches, its gradients are right."),
        ({}, {"loss_is_judged": False}, "those of its loss, which was not judged."),
        ({}, {"changed": ["a-patch"]}, "without the patches this job has a fault that the check does not cover."),
        ({"fault": "gradient"}, {"changed": ["a-patch"]}, "With them its gradients are right."),
        ({"fault": "loop-count"}, {"fault": "loop-count"}, "where no patch reaches."),
    ],
)
def test_conclusions(stock, patched, ending):
    assert as_text([run("stock", **stock), run("patched", **patched)]).endswith(ending)


def test_a_node_without_rank_0_has_the_verdict_too():
    assert as_json([run("patched", rank=2)], 0)["verdict"] == "match"
