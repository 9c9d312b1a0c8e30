"""Every way in, from installs outside the checkout."""

import json
import os

import pytest
from command_support import ONE_RANK, write_training
from installs import Environment, run
from support import assert_in_the_manual, needs_deepspeed

import _ds_gradfix_boot
from ds_gradfix.fixes import FRAMEWORKS

pytestmark = pytest.mark.slow
STOCK_ERROR = "element 0 of tensors does not require grad", "element 1 of tensors does not require grad"


def fails_as_stock(result):
    return any(text in result["outcome"] for text in STOCK_ERROR) or "Connection" in result["outcome"]


@needs_deepspeed
def test_the_flag_alone_fixes_a_script_in_every_form_of_config(installed):
    flagged = [(form, {"gradfix": True}) for form in ("dict", "path", "base64", "args")]
    others = [("dict", {}), ("dict", {"gradfix": False}), ("path", {"gradfix": {"strcit": True}})]
    (*fixed, untouched, off, mistyped), log = installed.train(*flagged, *others)
    assert [result["outcome"] for result in fixed] == ["trained"] * 4
    assert fails_as_stock(untouched) and not untouched["loaded"]
    assert fails_as_stock(off)
    assert "unknown key 'strcit'" in mistyped["outcome"]
    assert log.count("[ds_gradfix] applied: ") == 4, "one line a job, from rank 0"


@needs_deepspeed
def test_the_flag_and_the_commands_work_from_a_git_url(repository, tmp_path, user_without_view):
    environment = Environment(tmp_path).install(f"git+file://{repository}")
    assert environment.train(("dict", {"gradfix": True}))[0][0]["outcome"] == "trained"

    command = environment.folder / "bin" / "ds-gradfix"
    (tmp_path / "config.json").write_text('{"gradfix": true}')
    assert environment.run(command, "doctor", "--require-covered", "config.json").stdout.startswith("COVERED")
    verified = environment.run(command, "verify", "--device", "cpu", "pipeline-boundary").stdout
    assert_in_the_manual("docs/commands.md", "\n".join(verified.splitlines()[:2]))
    script = write_training(user_without_view)
    checked = environment.run(command, "check", "--in-place", "--", environment.python, script, **ONE_RANK)
    assert "patched  match" in checked.stdout


@needs_deepspeed
def test_the_variable_alone_fixes_a_script(installed):
    (unflagged, off), _ = installed.train(("dict", {}), ("dict", {"gradfix": False}), DS_GRADFIX="1")
    assert unflagged["outcome"] == "trained"
    assert fails_as_stock(off)


@needs_deepspeed
def test_run_covers_an_install_whose_pth_file_is_not_read(wheel, tmp_path):
    environment = Environment(tmp_path).install("--target", tmp_path / "target", wheel)
    path = os.pathsep.join(filter(None, [str(tmp_path / "target"), os.environ.get("PYTHONPATH")]))
    doctor = environment.run("-m", "ds_gradfix", "doctor", check=False, PYTHONPATH=path)
    assert "The config flag cannot fire here" in doctor.stdout
    (result,), _ = environment.train(("dict", {}), through=("-m", "ds_gradfix", "run"), PYTHONPATH=path)
    assert result["outcome"] == "trained"


def test_run_keeps_the_exit_code_and_the_users_sitecustomize(installed, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("CODE = 5")
    script = "import sitecustomize; raise SystemExit(sitecustomize.CODE)"
    command = installed.folder / "bin" / "ds-gradfix", "run", installed.python, "-c", script
    assert run(*command, cwd=installed.folder, check=False, PYTHONPATH=str(tmp_path)).returncode == 5


def test_a_bad_variable_is_bad_input_to_the_command(installed):
    command = installed.folder / "bin" / "ds-gradfix", "doctor"
    done = run(*command, cwd=installed.folder, check=False, DS_GRADFIX_DISABLE="nope")
    assert (done.returncode, done.stderr.startswith("ds-gradfix: unknown patch id 'nope'")) == (2, True)


@pytest.mark.parametrize("value", ["", "1", "nonsense"])
def test_the_start_of_python_loads_only_the_boot_module(installed, value):
    listing = "import sys; print(*sys.modules)"
    loaded = set(installed.run("-c", listing, DS_GRADFIX=value).stdout.split())
    bare = set(run(installed.python, "-S", "-c", f"import site; {listing}", cwd=installed.folder).stdout.split())
    assert loaded - bare <= {"_ds_gradfix_boot", "_ds_gradfix_boot.import_hook", "__future__", "sitecustomize"}


def test_importing_status_and_doctor_load_no_framework(installed):
    script = "import sys, ds_gradfix.cli; ds_gradfix.status(); ds_gradfix.cli.main(['doctor']); print(*sys.modules)"
    output = installed.run("-c", script).stdout
    assert "The config flag can fire here" in output
    assert not {"torch", "numpy", *(framework.module for framework in FRAMEWORKS)} & set(
        output.splitlines()[-1].split()
    )


def test_the_boot_module_watches_every_framework():
    assert set(_ds_gradfix_boot.FRAMEWORK_MODULES) == {framework.module for framework in FRAMEWORKS}


@needs_deepspeed
def test_importing_after_deepspeed_patches_it_and_revert_restores_every_function(installed):
    script = """
import sys, deepspeed

def snapshot():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("deepspeed.runtime")]
    owners = modules + [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    found = {(id(owner), name): x for owner in owners for name, x in vars(owner).items() if callable(x)}
    return {**found, **deepspeed.PipelineEngine._INSTRUCTION_MAP}

stock = snapshot()
import ds_gradfix
states = {row.id: row.state for row in ds_gradfix.status() if row.framework == "deepspeed"}
assert states.pop("zero-stage3-diverging-ranks") == "disabled"
assert states["pipeline-boundary"] == "applied" and set(states.values()) <= {"applied", "not needed"}, states
assert snapshot() != stock
ds_gradfix.revert()
now = snapshot()
assert all(now[key] is stock[key] for key in stock)
assert not [key for key in now if key not in stock and key[0] in {known[0] for known in stock if type(known) is tuple}]
"""
    installed.run("-c", script, DS_ACCELERATOR="cpu")


@needs_deepspeed
def test_status_and_verify_from_the_wheel(installed):
    rows = json.loads(installed.run("-m", "ds_gradfix", "status", "--json").stdout)["patches"]
    assert {row["id"]: row["state"] for row in rows}["pipeline-boundary"] == "applied"
    done = installed.run("-m", "ds_gradfix", "verify", "--json", "--device", "cpu", "pipeline-clip-norm")
    (result,) = json.loads(done.stdout)["results"]
    assert result["stock"]["result"] in ("wrong", "crash")
    assert (result["patched"]["result"], result["patched"]["error"] < 1e-4) == ("ok", True)
    assert "[1/2] patched: pipeline_clipped: ok" in done.stderr


@needs_deepspeed
def test_verify_catches_a_broken_patch(wheel, tmp_path):
    environment = Environment(tmp_path).install(wheel)
    source = environment.site / "ds_gradfix" / "fixes" / "deepspeed" / "pipeline" / "clip_norm.py"
    source.write_text(
        source.read_text()
        .replace("get_model_parallel_rank=lambda: 1", "unused=None")
        .replace("not is_tied_copy", "False")
    )
    done = environment.run("-m", "ds_gradfix", "verify", "--device", "cpu", "pipeline-clip-norm", check=False)
    assert (done.returncode, "pipeline-clip-norm FAILED: wrong" in done.stdout) == (1, True)
