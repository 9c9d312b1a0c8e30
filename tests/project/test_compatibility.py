"""What the user docs of a release have shown still works. Add to these lists at a release, and never take from them."""

import inspect
import json
import subprocess
import sys

import pytest
import torch

import ds_gradfix
from ds_gradfix import State
from ds_gradfix.activation import REGISTRY, follow_flag, known_ids
from ds_gradfix.cli import main

PATCH_IDS = """
engine-accumulation-scale engine-autograd-grad engine-backward-prologue engine-bf16-loss-scale
engine-bf16-reduce-order engine-bf16-resume engine-bf16-wrapper engine-bf16-zero-grad engine-direct-backward
engine-fp16-first-step engine-fp16-fused-step engine-fp16-loss-scale engine-fp16-scale-growth engine-hook-none
engine-no-sync-scale engine-unscaled-backward engine-zero-scale-growth megatron-frozen-recompute
megatron-frozen-selective-recompute megatron-frozen-stage megatron-frozen-tied megatron-missing-gradient
megatron-overlap-unused megatron-p2p-order megatron-tied-disagreement megatron-view-output neuron-frozen-stage
neuron-recv-requires-grad neuron-single-output neuron-unused-input pipeline-bf16-clip pipeline-boundary
pipeline-checkpoint pipeline-clip-norm pipeline-direct-backward pipeline-fp16-clip pipeline-fp32-sums
pipeline-gas-average pipeline-gas-once pipeline-idle-stage pipeline-single-backward pipeline-tied-gradients
pipeline-timers tensor-parallel-gradients tensor-parallel-tied-bias torch-p2p-wrapped-ops zero-accumulation
zero-bucket-order zero-cpu-reduce zero-fp32-sums-average zero-gradient-twice zero-lost-hooks zero-many-backwards
zero-offload-accumulation zero-offload-unused zero-stage3-gather-wait zero-stage3-lockstep zero-stage3-sums
"""
EXPORTS = (
    "BoundaryError GradfixError MismatchError PatchError PatchStatus PeerError SettingsError State apply audit check "
    "report revert status"
)
PARAMETERS = {ds_gradfix.apply: "enable disable strict", ds_gradfix.audit: "model steps"}


def lacking(owner, names):
    return [name for name in names.split() if not hasattr(owner, name)]


@pytest.fixture
def _selection_restored():
    selection = REGISTRY.selection
    yield
    REGISTRY.select(selection)


def test_exports():
    assert set(EXPORTS.split()) <= set(ds_gradfix.__all__)
    assert lacking(ds_gradfix, EXPORTS) == []


def test_parameters_keep_their_names_and_places():
    for function, names in PARAMETERS.items():
        assert list(inspect.signature(function).parameters)[: len(names.split())] == names.split()


def test_records_states_and_errors():
    assert ds_gradfix.PatchStatus._fields == ("id", "state", "reason", "framework", "version")
    names = ("PENDING", "APPLIED", "NOT_NEEDED", "DISABLED", "UNRECOGNISED", "CONFLICT")
    assert [State[name] for name in names] == [name.lower().replace("_", " ") for name in names]
    for name in ("Boundary", "Patch", "Peer", "Settings"):
        assert issubclass(getattr(ds_gradfix, f"{name}Error"), ds_gradfix.GradfixError)
    assert issubclass(ds_gradfix.GradfixError, RuntimeError) and issubclass(ds_gradfix.SettingsError, ValueError)


@pytest.mark.usefixtures("_selection_restored")
def test_patch_ids_config_keys_and_variables(monkeypatch):
    ids = PATCH_IDS.split()
    assert set(ids) <= set(known_ids())
    monkeypatch.setenv("DS_GRADFIX_DISABLE", ",".join(ids[1:5]))
    follow_flag({"gradfix": {"enabled": True, "enable": ids[5:], "disable": ids[:1], "strict": False, "audit": False}})
    assert (REGISTRY.selection.enable, REGISTRY.selection.disable) == (set(ids[5:]), set(ids[:5]))


@pytest.mark.usefixtures("_selection_restored")
def test_strict_allows_a_patch_to_be_turned_off_by_name():
    ds_gradfix.apply(disable=["pipeline-clip-norm"], strict=True)
    assert {row.id: row.state for row in ds_gradfix.status()}["pipeline-clip-norm"] is State.DISABLED


def test_the_audit():
    model = torch.nn.ModuleList([torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)])
    model.forward = lambda x: model[0](x)
    with ds_gradfix.audit(model, steps=3) as audit:
        model(torch.ones(1)).backward()
    (finding,) = audit.finish()
    assert (audit.finished, audit.findings) == (True, [finding])
    assert lacking(finding, "parameter problem rank stage module cause") == []


def answer(capsys, *arguments):
    return main([*arguments, "--json"]), json.loads(capsys.readouterr().out)


def test_doctor(capsys, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    code, report = answer(capsys, "doctor", str(tmp_path / "config.json"))
    assert (code, set(report) >= {"installed", "config", "faults", "flag"}) == (1, True)
    assert set(report["flag"]) >= {"in_config", "can_fire", "reason"}
    keys = "patch framework silent certain effect only_if fixed_in patch_is_off"
    assert set(report["faults"][0]) >= set(keys.split())
    assert main(["doctor", str(tmp_path / "absent.json")]) == 2


def test_status(capsys, monkeypatch):
    monkeypatch.setattr("ds_gradfix.cli.status.is_installed", lambda module: False)  # spares the imports
    code, report = answer(capsys, "status")
    assert (code, set(report["patches"][0]) >= set(ds_gradfix.PatchStatus._fields)) == (0, True)


def test_verify(capsys):
    code, report = answer(capsys, "verify", "torch-p2p-wrapped-ops", "--device", "cpu")
    assert (code, report["ok"], report["device"]) == (0, True, "cpu")
    assert set(report["results"][0]) >= {"patch", "fixture", "skipped", "stock", "patched"}
    assert set(report["results"][0]["patched"]) >= {"result", "error", "detail"}


def test_version_and_run():
    def output(*arguments):
        return subprocess.check_output([sys.executable, "-m", "ds_gradfix", *arguments], text=True, timeout=60).strip()

    assert output("--version") == f"ds_gradfix {ds_gradfix.__version__}"
    assert output("run", sys.executable, "-c", "import os; print(os.environ['DS_GRADFIX'])") == "1"
