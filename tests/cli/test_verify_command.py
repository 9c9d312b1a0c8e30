"""What `ds-gradfix verify` answers when it has nothing to show."""

import json

import pytest

from ds_gradfix.cli import main
from ds_gradfix.verify import plan
from ds_gradfix.verify.fixture import Fixture


def run(capsys, *ids):
    code = main(["verify", "--json", "--device", "cpu", *ids])
    output = capsys.readouterr()
    return code, json.loads(output.out)["ok"], output.err


def test_a_framework_that_fails_to_import_is_no_success(monkeypatch, capsys):
    def preload(framework, device):
        raise ImportError("undefined symbol")

    monkeypatch.setattr(plan, "preload", preload)
    code, ok, errors = run(capsys, "torch-p2p-wrapped-ops")
    assert (code, ok) == (3, False)
    assert "not verified: importing torch raised ImportError: undefined symbol" in errors


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (plan, "is_installed", lambda module: module == "torch", "is not installed"),
        (Fixture, "obstacle", lambda *args: "needs 8 GPUs", "needs 8 GPUs"),
        (plan, "fixtures_of", lambda framework: [], "no fixture shows"),
    ],
)
def test_no_fixture_that_can_run_is_no_success(monkeypatch, capsys, owner, name, replacement, reason):
    monkeypatch.setattr(owner, name, replacement)
    code, ok, errors = run(capsys, "pipeline-boundary")
    assert (code, ok, reason in errors) == (3, False, True)
