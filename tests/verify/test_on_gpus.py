"""What `verify` does about GPUs, budgets, records and compiled ops. Stand-ins replace the ranks and the compiler."""

import json
import multiprocessing
import os
import signal
import time

import pytest
import torch
from support import require

from ds_gradfix.cli import main
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify import compiled_ops, gpus, plan, trial
from ds_gradfix.verify.compare import Comparison
from ds_gradfix.verify.fixture import fixtures_of
from ds_gradfix.verify.ranks import TIME_LIMIT, RanksCrashed, RanksHung
from ds_gradfix.verify.schedule import PARTS

pytestmark = pytest.mark.slow
PATCH = "torch-p2p-wrapped-ops"
RIGHT = [Comparison(0.0, "", "digest")]
ONE_GPU = gpus.Machine([{"name": "a stand-in", "memory_mib": 1}], {"driver": "1"})


def test_ranks_claim_separate_hosts_only_where_they_share_gpus():
    assert [gpus.variables_for(rank, 2, 2) for rank in (0, 1)] == [{"LOCAL_RANK": "0"}, {"LOCAL_RANK": "1"}]
    sharing = [gpus.variables_for(rank, 3, 2) for rank in range(3)]
    assert [each["LOCAL_RANK"] for each in sharing] == ["0", "1", "0"]
    assert len({each["NCCL_HOSTID"] for each in sharing}) == 3


@pytest.mark.parametrize(("version", "works"), [("2.2.2", False), ("2.6.0", True), ("2.7.0", False), ("2.7.1", True)])
def test_eager_communicators_need_a_torch_that_has_them(monkeypatch, version, works):
    monkeypatch.setattr(gpus, "installed_version", lambda framework: version)
    assert (not gpus.why_not_eager()) == works


def all_right(work, **options):
    return RIGHT


def is_stock(work):
    return work is not gpus.talk and not work.args[2].on


@pytest.fixture
def verify_on(monkeypatch, capsys, tmp_path):
    """Runs the command as if on one GPU, where `ranks(work, **options)` says what each run gives."""

    def run(ranks, *options, ids=(PATCH,), machine=ONE_GPU):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(gpus, "describe_machine", lambda: machine)
        monkeypatch.setattr(plan, "preload", lambda framework, device: None)
        monkeypatch.setattr(plan, "run_ranks", lambda *args, **options: None)
        monkeypatch.setattr(trial, "run_ranks", lambda work, world, **options: ranks(work, **options))
        code = main(["verify", "--device", "cuda", "--record", str(tmp_path / "gpu.json"), *options, *ids])
        assert not multiprocessing.active_children()
        return code, "".join(capsys.readouterr()), json.loads((tmp_path / "gpu.json").read_bytes())

    return run


@pytest.mark.parametrize(("refused", "used"), [(("eager",), {"lazy"}), (("eager", "lazy"), {"gloo"})])
def test_a_refusal_of_nccl_is_quoted_and_the_fixtures_take_another_way(verify_on, refused, used):
    def ranks(work, transport, **options):
        if transport in refused:
            raise RanksCrashed("rank 0: NCCL error", "init.cc:1 NCCL WARN Duplicate GPU detected : rank 0 and rank 1\n")
        return RIGHT

    code, printed, written = verify_on(ranks)
    assert (code, written["ok"], written["complete"], "FAILED" in printed) == (3, False, True, False)
    how = "" if "lazy" in refused else " with eager communicators"
    assert f"NCCL does not run 2 ranks on 1 GPU{how}: Duplicate GPU detected" in written["not_verified"]
    assert written["not_verified"] in printed
    assert {run["transport"] for run in written["runs"] if run["fixture"]} == used
    assert {row["backend"] == "gloo" for row in written["results"]} == {"ok over gloo" in printed} == {"gloo" in used}


def test_where_no_transport_works_no_patch_is_blamed(verify_on):
    def ranks(work, **options):
        raise RanksCrashed("rank 0: RuntimeError: CUDA-capable device(s) is/are busy")

    code, printed, written = verify_on(ranks)
    assert (code, "FAILED" in printed, "is/are busy" in written["not_verified"]) == (3, False, True)
    assert all(row["skipped"] for row in written["results"])


def test_a_failure_that_nccl_alone_does_not_have_is_the_patchs(verify_on):
    def ranks(work, transport, **options):
        if transport == "lazy" and work is not gpus.talk:
            raise RanksCrashed("rank 0: KeyError", f"Traceback in {os.path.expanduser('~')}/train.py")
        return RIGHT

    code, printed, written = verify_on(ranks)
    assert (code, f"{PATCH} FAILED with lazy communicators" in printed) == (1, True)
    assert written["results"][0]["output"] == "Traceback in ~/train.py"


def test_stock_is_given_only_a_few_times_what_the_patched_run_took(verify_on):
    def ranks(work, limit, **options):
        if is_stock(work):
            raise RanksHung(str(limit))
        return RIGHT

    limits = [float(row["stock"]["detail"]) for row in verify_on(ranks)[2]["results"]]
    assert limits and all(gpus.START_SECONDS <= limit < TIME_LIMIT / 2 for limit in limits)


@pytest.mark.parametrize(("cut", "status"), [("budget", 3), ("SIGINT", 130), ("SIGTERM", 130)])
def test_a_run_that_is_cut_off_resumes_and_repeats_nothing(verify_on, tmp_path, cut, status):
    command, tally = os.getpid(), tmp_path / "tally"

    def until_stock(work, **options):
        if is_stock(work):
            if cut != "budget":
                os.kill(command, signal.Signals[cut])
            time.sleep(600)
        return RIGHT

    def counted(work, **options):
        with tally.open("a") as file:
            file.write(".")
        return RIGHT

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    code, printed, first = verify_on(until_stock, "--budget", "5" if cut == "budget" else "600")
    signal.signal(signal.SIGINT, before)
    assert (code, first["complete"], first["ok"], "of the budget" in printed) == (status, False, False, True)
    assert {run["part"] for run in first["runs"]} == {"NCCL alone", "patched"}
    code, _, whole = verify_on(counted, "--resume")
    assert (code, whole["complete"], whole["ok"], whole["record"]) == (0, True, True, 2)
    assert whole["runs"][: len(first["runs"])] == first["runs"]
    assert len(tally.read_text()) == len(whole["runs"]) - len(first["runs"])
    assert all(row["same_bits"] for row in whole["results"])


def test_a_failure_outlives_a_resume(verify_on):
    first = verify_on(lambda work, **options: [Comparison(float("inf"), "weight", "")], "--resume")
    again = verify_on(all_right, "--resume")
    assert (first[0], again[0], again[2]) == (1, 1, first[2])
    assert "wrong (inf)" in again[1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"machine": ONE_GPU._replace(versions={"driver": "2"})}, "driver was 1 and is 2"),
        ({"ids": ()}, f"ids was ['{PATCH}'] and is []"),
    ],
)
def test_runs_from_other_conditions_are_not_mixed(verify_on, change, reason):
    first = verify_on(all_right)[2]
    code, printed, written = verify_on(all_right, "--resume", **change)
    assert (code, reason in printed, written) == (2, True, first)


def test_a_record_that_an_editor_has_saved_resumes(verify_on, tmp_path):
    first = verify_on(all_right)[2]
    (tmp_path / "gpu.json").write_text(json.dumps(first, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert verify_on(all_right, "--resume")[::2] == (0, first)


@pytest.mark.parametrize(
    ("name", "content", "options", "reason"),
    [
        ("earlier.json", "kept", [], "File exists. Add --resume"),
        ("absent/gpu.json", "kept", [], "No such file"),
        ("earlier.json", '{"record": 1}', ["--resume"], "it has format 1"),
        ("earlier.json", '{"record": 2, "da', ["--resume"], "it is damaged, or no record"),
        ("earlier.json", "[]", ["--resume"], "it is damaged, or no record"),
    ],
)
def test_a_record_that_cannot_be_used_is_refused_and_kept(tmp_path, capsys, name, content, options, reason):
    (tmp_path / "earlier.json").write_text(content)
    assert main(["verify", "--device", "cpu", "--record", str(tmp_path / name), *options, PATCH]) == 2
    assert reason in capsys.readouterr().err
    assert (tmp_path / "earlier.json").read_text() == content


def test_resume_needs_a_record(capsys):
    assert main(["verify", "--resume"]) == 2
    assert "--record FILE" in capsys.readouterr().err


def test_a_record_of_everything_goes_through_the_parts_in_order(verify_on, monkeypatch):
    require(DEEPSPEED)
    monkeypatch.setattr(plan, "is_installed", lambda module: module == "deepspeed")
    monkeypatch.setattr(plan, "_patches_of", lambda framework, request: [DEEPSPEED])
    monkeypatch.setattr(plan, "_for_patch", lambda *args: [])
    monkeypatch.setattr(compiled_ops, "_build", lambda op, device: "" if op == "CPUAdam" else "needs nvcc")
    code, _, written = verify_on(all_right, ids=())
    parts = [run["part"] for run in written["runs"]]
    assert (code, set(parts), parts) == (0, set(PARTS), sorted(parts, key=PARTS.index))
    skipped = {row["fixture"]: row["skipped"] for row in written["results"]}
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
