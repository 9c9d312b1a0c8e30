"""What `doctor` and `status` print: the verdict, what is covered, the exit code for CI, and the length."""

import json
import sys
from pathlib import Path

import pytest

import _ds_gradfix_boot
from ds_gradfix import PatchStatus, State
from ds_gradfix.activation import REGISTRY
from ds_gradfix.cli import diagnosis, main, status
from ds_gradfix.cli.unpatched import Unpatched
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry import Patch

OTHERS = {"torch": "2.13.0", "megatron-core": "0.16.1", "lightning": "2.6.6"}
ZERO3 = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}, "gradient_accumulation_steps": "auto"}
ZERO2 = {"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 4}


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_ds_gradfix_boot, "started_by_pth", True)
    monkeypatch.delenv("DS_GRADFIX", raising=False)
    monkeypatch.chdir(tmp_path)

    def run(config, *arguments, version="0.18.2", name="config.json", others=OTHERS):
        versions = {"deepspeed": version, **others}
        monkeypatch.setattr(diagnosis, "installed_version", lambda framework: versions.get(framework.name))
        if config is not None:
            (tmp_path / name).write_text(json.dumps(config))
        code = main(["doctor", *([name] if config is not None and "--" not in arguments else []), *arguments])
        return code, capsys.readouterr().out

    return run


def fits(text, lines):
    return len(text.splitlines()) <= lines and max(map(len, text.splitlines())) <= 120


@pytest.mark.parametrize("version", ["0.15.0", "0.16.7", "0.18.2", "0.18.4", "0.20.3"])
def test_an_ordinary_zero3_config_gets_twenty_lines_and_no_megatron(doctor, version):
    _, text = doctor(ZERO3, version=version)
    assert fits(text, 20), text
    assert text.startswith("NOT COVERED: ") and "ds-gradfix check" in text.splitlines()[-1]
    assert "megatron" not in (text + doctor(ZERO3, "--all", version=version)[1]).lower()


def test_the_length_does_not_depend_on_the_registry(doctor, monkeypatch):
    many = [Patch(f"p-{n}", "long " * 40, "", only_if="so " * 60 * (n % 2), default=n % 3 > 0) for n in range(300)]
    monkeypatch.setitem(REGISTRY._patches, DEEPSPEED, many)
    _, text = doctor({"gradfix": {"disable": [patch.id for patch in many[:150]]}})
    assert fits(text, 20), text
    assert "more," in text and 'under "enable"' in text
    assert all(f" {patch.id} " in doctor({}, "--all")[1] for patch in many[:3])


def test_a_certain_fault_is_described_with_whether_it_is_covered(doctor):
    assert "NOT COVERED: zero-accumulation (wrong weights, no error; fixed in deepspeed 0.18.3)" in doctor(ZERO2)[1]
    _, text = doctor({**ZERO2, "gradfix": True})
    assert text.startswith("COVERED: ") and "  covered: zero-accumulation" in text


@pytest.mark.parametrize(
    ("flag", "variable", "code"),
    [
        (None, "", 1),
        (True, "", 0),
        (None, "1", 0),
        (False, "1", 1),
        (True, "0", 1),
        ({"disable": ["zero-accumulation"]}, "", 1),
        ({"disable": ["pipeline-boundary", "megatron-view-output"]}, "", 0),
    ],
)
def test_the_gate(doctor, monkeypatch, flag, variable, code):
    monkeypatch.setenv("DS_GRADFIX", variable)
    config = ZERO2 if flag is None else {**ZERO2, "gradfix": flag}
    found, text = doctor(config, "--require-covered")
    assert (found, text.startswith("COVERED")) == (code, code == 0)
    assert doctor(config)[0] == 1


def test_the_gate_fails_where_the_flag_cannot_fire_or_deepspeed_is_absent(doctor, monkeypatch):
    config = {**ZERO2, "gradfix": True}
    code, text = doctor(config, "--require-covered", version=None)
    assert (code, text.startswith("CANNOT TELL")) == (1, True)
    monkeypatch.setattr(_ds_gradfix_boot, "started_by_pth", False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    code, text = doctor(config, "--require-covered")
    assert (code, "cannot fire here" in text) == (1, True)


def test_a_patch_whose_requirement_is_off_covers_nothing(doctor):
    report = json.loads(doctor({**ZERO2, "gradfix": {"disable": ["zero-accumulation"]}}, "--json")[1])
    fault = next(fault for fault in report["faults"] if fault["patch"] == "zero-many-backwards")
    assert (fault["covered"], fault["patch_is_off"].startswith("needs zero-accumulation")) == (False, True)


def test_zero3_is_pointed_to_the_patch_for_diverging_ranks(doctor):
    code, text = doctor({**ZERO3, "gradfix": True}, "--require-covered")
    assert (code, '"enable": zero-stage3-diverging-ranks' in text) == (0, True)
    code, text = doctor({**ZERO3, "gradfix": {"enable": ["zero-stage3-diverging-ranks"]}}, "--require-covered", "--all")
    assert (code, "covered: zero-stage3-diverging-ranks" in text, "covered: zero-stage3-lockstep" in text) == (
        0,
        True,
        False,
    )


def test_json_keeps_the_entries_of_other_frameworks(doctor):
    faults = json.loads(doctor(ZERO3, "--json")[1])["faults"]
    assert {fault["for_this_job"] for fault in faults if fault["framework"] == "megatron-core"} == {False}


def test_a_fault_with_no_patch(doctor, monkeypatch):
    known = Unpatched(DEEPSPEED, "it melts", "use ZeRO-3", "<0.19", ({"zero_stage": (2,)},))
    monkeypatch.setattr(diagnosis, "UNPATCHED", (known, known._replace(fault="it cracks", only_if="it is cold")))
    config = {**ZERO2, "gradfix": True}
    code, text = doctor(config, "--require-covered")
    assert (code, "NO PATCH" in text, "Way out: use ZeRO-3" in text, "No patch: 1 fault" in text) == (1, *[True] * 3)
    assert "Only if it is cold" in doctor(config, "--all")[1]
    assert doctor(config, "--require-covered", version="0.19.0")[0] == 0
    assert doctor({**ZERO3, "gradfix": True}, "--require-covered")[0] == 0


def test_the_flag_in_an_accelerate_file(doctor):
    pytest.importorskip("yaml")
    assert "`gradfix: true` under deepspeed_config" in doctor({"deepspeed_config": {"zero_stage": 3}}, name="a.yaml")[1]
    flagged = {"deepspeed_config": {"zero_stage": 3, "gradfix": True}}
    assert doctor(flagged, "--require-covered", name="a.yaml")[0] == 0


def test_a_command_that_names_a_deepspeed_config(doctor, tmp_path):
    (tmp_path / "train.py").touch()
    assert doctor(ZERO2, "--", "deepspeed", "train.py", "--deepspeed=config.json") == doctor(ZERO2)


def checkout(folder, minor, patch):
    (folder / "megatron" / "core").mkdir(parents=True)
    (folder / "megatron" / "core" / "__init__.py").write_text("raise SystemExit('doctor imported it')")
    (folder / "megatron" / "core" / "package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\nPATCH = {patch}\n")
    (folder / "pretrain_gpt.py").touch()
    return str(folder / "pretrain_gpt.py")


INTERLEAVED = ["--pipeline-model-parallel-size", "2", "--num-layers-per-virtual-pipeline-stage", "1"]
INTERLEAVED += ["--no-overlap-p2p-communication"]


@pytest.mark.parametrize(("minor", "patch", "listed"), [(11, 0, True), (20, 1, True), (21, 0, False)])
def test_a_checkout_beside_the_script_is_judged(doctor, tmp_path, minor, patch, listed):
    """One that calls itself 0.20.1, the release with the fix, may be older than that."""
    script = checkout(tmp_path / "Megatron-LM", minor, patch)
    _, text = doctor(None, "--all", "--", "torchrun", "--nproc_per_node", "8", script, *INTERLEAVED)
    assert f"megatron-core 0.{minor}.{patch}" in text and "deepspeed" not in text
    assert ("megatron-p2p-order" in text) == listed
    assert fits(doctor(None, "--", script, *INTERLEAVED)[1], 20)
    assert "megatron-p2p-order" not in doctor(None, "--all", "--", script)[1]


def test_a_megatron_without_core_cannot_be_judged(doctor, tmp_path):
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron" / "__init__.py").touch()
    (tmp_path / "train.py").touch()
    code, text = doctor(None, "--require-covered", "--", "train.py")
    assert (code, text.startswith("CANNOT TELL"), "no megatron.core" in " ".join(text.split())) == (1, True, True)


def test_megatron_deepspeed_is_judged_on_both(doctor, tmp_path):
    arguments = checkout(tmp_path, 11, 0), "--micro-batch-size", "1", "--deepspeed", "--deepspeed_config", "config.json"
    _, text = doctor(ZERO2, "--", *arguments)
    assert "zero-accumulation" in text and "megatron-core 0.11.0" in text


def test_status_fits_one_screen():
    def rows(state, reason):
        return [PatchStatus(f"p-{n}", state, reason(n), "deepspeed", "0.20.3") for n in range(200)]

    text = status.grouped(rows(State.APPLIED, str) + rows(State.DISABLED, lambda n: "turned off"))
    assert fits(text, 23) and "200 applied, 200 disabled" in text and text.count("turned off") == 1
    text = status.grouped(rows(State.DISABLED, lambda n: "off") + rows(State.UNRECOGNISED, lambda n: f"{n} " * 200))
    assert fits(text, 23) and "unrecognised: 0 0" in text and "more that are not applied" in text


def test_status_prints_no_start_up_log(tmp_path, monkeypatch, capfd):
    (tmp_path / "neuronx_distributed.py").write_text("import os; os.write(1, b'banner'); os.write(2, b'banner'); 1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "neuronx_distributed", raising=False)
    monkeypatch.setattr(status, "is_installed", lambda module: module == "neuronx_distributed")
    assert main(["status"]) == 0
    assert "banner" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(("version", "bound"), [("0.13.5", "oldest"), ("0.99.0", "newest")])
def test_an_untested_release_is_never_covered(doctor, version, bound):
    covered_config = {**ZERO2, "gradfix": True}
    _, text = doctor(covered_config, version=version)
    assert not text.startswith("COVERED") and f"untested: the {bound} that has been tested" in " ".join(text.split())
    report = json.loads(doctor(covered_config, "--json", version=version)[1])
    assert not report["covered"] and list(report["untested"]) == ["deepspeed"]


def test_the_manuals_sample_is_what_it_prints(doctor):
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    _, text = doctor({**ZERO2, "gradfix": True}, version="0.18.2", others={"torch": "2.13.0"})
    assert f"```text\n{text}```" in manual
