"""What `verify` does about GPUs, records and compiled ops. Stand-ins take the place of the ranks and the compiler."""

import json
import os

import pytest
import torch

from ds_gradfix.cli import main, record, verify
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify import compiled_ops, gpus, trial
from ds_gradfix.verify.compare import Comparison
from ds_gradfix.verify.fixture import fixtures_of
from ds_gradfix.verify.ranks import RanksCrashed

PATCH = "torch-p2p-wrapped-ops"


def test_ranks_claim_separate_hosts_only_where_they_share_gpus():
    assert [gpus.variables_for(rank, 2, 2) for rank in (0, 1)] == [{"LOCAL_RANK": "0"}, {"LOCAL_RANK": "1"}]
    sharing = [gpus.variables_for(rank, 3, 2) for rank in range(3)]
    assert [each["LOCAL_RANK"] for each in sharing] == ["0", "1", "0"]
    assert len({each["NCCL_HOSTID"] for each in sharing}) == 3


@pytest.mark.parametrize(("version", "works"), [("2.2.2", False), ("2.6.0", True), ("2.7.0", False), ("2.7.1", True)])
def test_eager_communicators_need_a_torch_that_has_them(monkeypatch, version, works):
    monkeypatch.setattr(gpus, "installed_version", lambda framework: version)
    assert (not gpus.why_not_eager()) == works


@pytest.fixture
def verify_on(monkeypatch, capsys, tmp_path):
    """Runs the command as if on one GPU, where `ranks(work, eager)` says what each run gives."""

    def run(ranks):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(record, "_hardware", lambda device: {})
        monkeypatch.setattr(record, "_versions", lambda device: {})
        monkeypatch.setattr(trial, "_nccl_refusals", {})
        monkeypatch.setattr(trial, "run_ranks", lambda work, world, eager=False, **options: ranks(work, eager))
        code = main(["verify", "--device", "cuda", "--record", str(tmp_path / "gpu.json"), PATCH])
        return code, "".join(capsys.readouterr()), json.loads((tmp_path / "gpu.json").read_text())

    return run


@pytest.mark.parametrize("refuses_lazy", [True, False])
def test_a_refusal_of_nccl_is_quoted_and_blamed_on_no_patch(verify_on, refuses_lazy):
    def ranks(work, eager):
        if eager or refuses_lazy:
            raise RanksCrashed("rank 0: NCCL error", "init.cc:1 NCCL WARN Duplicate GPU detected : rank 0 and rank 1\n")
        return [Comparison(0.0, "", "")]

    code, printed, written = verify_on(ranks)
    assert (code, written["ok"], "FAILED" in printed) == (3, False, False)
    how = "" if refuses_lazy else " with eager communicators"
    assert f"NCCL does not run 2 ranks on 1 GPU{how}: Duplicate GPU detected" in written["not_verified"]
    assert written["not_verified"] in printed


def test_a_failure_that_nccl_alone_does_not_have_is_the_patchs(verify_on):
    def ranks(work, eager):
        if eager and work is not gpus.talk_through_nccl:
            raise RanksCrashed("rank 0: KeyError", f"Traceback in {os.path.expanduser('~')}/train.py")
        return [Comparison(0.0, "", "")]

    code, printed, written = verify_on(ranks)
    assert (code, f"{PATCH} FAILED with eager communicators" in printed) == (1, True)
    assert written["results"][0]["output"] == "Traceback in ~/train.py"


def test_an_interrupted_run_leaves_a_record_that_says_so(verify_on):
    def ranks(work, eager):
        raise KeyboardInterrupt

    code, _, written = verify_on(ranks)
    assert (code, written["complete"], written["ok"]) == (130, False, False)


@pytest.mark.parametrize(("name", "reason"), [("earlier.json", "File exists"), ("absent/gpu.json", "No such file")])
def test_a_record_that_cannot_be_written_is_refused_before_any_run(tmp_path, capsys, name, reason):
    (tmp_path / "earlier.json").write_text("kept")
    assert main(["verify", "--device", "cpu", "--record", str(tmp_path / name), PATCH]) == 2
    assert reason in capsys.readouterr().err
    assert (tmp_path / "earlier.json").read_text() == "kept"


def test_a_record_of_everything_has_the_compiled_optimizers(monkeypatch, tmp_path):
    monkeypatch.setattr(verify, "is_installed", lambda module: module in ("torch", "deepspeed"))
    monkeypatch.setattr(verify, "_load", lambda framework, device: "")
    monkeypatch.setattr(verify, "_plan_patch", lambda *args: [])
    monkeypatch.setattr(verify, "run_fixture", lambda *args, **options: trial.Verdict("ok", error=0.0))
    monkeypatch.setattr(compiled_ops, "_build", lambda op, device: "" if op == "CPUAdam" else "needs nvcc")
    assert main(["verify", "--device", "cpu", "--record", str(tmp_path / "all.json")]) == 0
    skipped = {row["fixture"]: row["skipped"] for row in json.loads((tmp_path / "all.json").read_text())["results"]}
    assert (skipped["zero2_offload_cpu_adam"], skipped["zero2_fused_adam"]) == (None, "needs nvcc")


def test_nothing_is_compiled_unasked(monkeypatch):
    monkeypatch.setattr(compiled_ops, "_problems", None)
    obstacles = [each.obstacle(DEEPSPEED) for each in fixtures_of(DEEPSPEED) if each.needs_op]
    assert obstacles and all(obstacles)


@pytest.mark.parametrize(
    ("script", "compiler", "reason"),
    [
        ("raise SystemExit(1)", "absent-c++", "needs absent-c++"),
        ("import time; time.sleep(60)", "c++", "was not built within"),
    ],
)
def test_a_build_that_fails_says_why_and_leaves_no_lock(monkeypatch, script, compiler, reason):
    lock = "import os; open(os.environ['TORCH_EXTENSIONS_DIR'] + '/lock', 'w')"
    monkeypatch.setattr(compiled_ops, "_LOAD", f"{lock}\n{script}")
    monkeypatch.setattr(compiled_ops, "TIME_LIMIT", 0.3 if "sleep" in script else 60)
    monkeypatch.setenv("CXX", compiler)
    before = os.environ.get("TORCH_EXTENSIONS_DIR")
    with compiled_ops.allowed():
        folder = os.environ["TORCH_EXTENSIONS_DIR"]
        assert reason in compiled_ops.obstacle("CPUAdam", "cpu")
    assert (os.path.exists(folder), os.environ.get("TORCH_EXTENSIONS_DIR")) == (False, before)
