"""`ds-gradfix check`, on scripts in new interpreters. DS_GRADFIX_TEST_CHECKS adds a slow run from the wheel."""

import json
import os
import shutil
import socket
import sys
import sysconfig
from pathlib import Path

import pytest
from jobs.strategies import release_is
from test_installed import installed, needs_deepspeed, repository, run, wheel  # noqa: F401  fixtures

SCRIPTS = Path(__file__).resolve().parent / "scripts"
ON_THE_CPU = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
ONE_RANK = {**ON_THE_CPU, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_SIZE": "1"}


def check(folder, *arguments, **variables):
    path = os.pathsep.join(filter(None, [str(SCRIPTS.parent.parent), os.environ.get("PYTHONPATH")]))
    command = sys.executable, "-m", "ds_gradfix", "check", *arguments
    return run(*command, cwd=folder, check=False, PYTHONPATH=path, **variables)


def check_code(folder, code, *options):
    return check(folder, "--only", "patched", *options, "--", sys.executable, "-c", code)


@needs_deepspeed
def test_a_script_is_wrong_on_stock_right_with_the_patches_and_saves_nothing(tmp_path):
    (tmp_path / "model.pt").write_text("the user's")
    done = check(tmp_path, "--steps", "2", "--timeout", "200", "--", SCRIPTS / "drops_a_batch.py", **ONE_RANK)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "patched  match: 2 parameters in steps 1 to 2" in done.stdout
    assert "weight of a micro-batch's loss: 1" in done.stdout
    assert "saves that were left out: DeepSpeedEngine.save_checkpoint, torch.save" in done.stdout
    if release_is(">=0.20.2"):  # some earlier releases lose the first pass anyway
        assert "patches that acted: zero-cleared-gradients" in done.stdout
        assert "all 2 parameters got 2 times their gradient" in done.stdout
        assert done.stdout.endswith("Without the patches this job trains on wrong gradients. With them it is right.\n")
    assert done.stderr.count("2 of 2 steps checked") == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.pt": "the user's"}


@needs_deepspeed
def test_a_mismatch_exits_with_1_and_json_has_the_findings(tmp_path):
    script = SCRIPTS / "drops_a_batch.py"
    done = check(tmp_path, "--only=stock", "--steps=1", "--json", "--timeout=200", "--", script, **ONE_RANK)
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"]) == ((1, False) if result["verdict"] == "mismatch" else (0, True))
    if release_is(">=0.20.2"):
        findings = result["runs"]["stock"]["checks"][0]["findings"]
        assert [(each["parameter"], round(each["ratio"], 3)) for each in findings] == [("weight", 2), ("bias", 2)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "needs a command"),
        (("--steps", "0", "--", "true"), "--steps must be positive"),
        (("--", "missing.py"), "cannot run 'missing.py'"),
        (("--", "no-such-launcher"), "cannot run 'no-such-launcher'"),
    ],
)
def test_bad_input_exits_with_2(tmp_path, arguments, message):
    done = check(tmp_path, *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_a_job_that_fails_exits_with_3_and_shows_its_output(tmp_path):
    done = check_code(tmp_path, "raise ValueError('no data')")
    assert (done.returncode, "| ValueError: no data" in done.stdout) == (3, True)
    assert "failed: the job exited with code 1" in done.stdout


def test_a_job_without_an_engine_is_not_checked(tmp_path):
    done = check_code(tmp_path, "pass")
    assert (done.returncode, "not checked: no DeepSpeed engine" in done.stdout) == (3, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_a_worker_in_a_session_of_its_own_is_ended_too(tmp_path):
    code = "import subprocess; print(subprocess.Popen(['sleep', '60'], start_new_session=True).pid)"
    (worker,) = json.loads(check_code(tmp_path, code, "--json").stdout)["runs"]["patched"]["output"]
    assert not Path("/proc", worker).exists()


def test_a_job_that_hangs_is_ended_at_the_timeout(tmp_path):
    done = check_code(tmp_path, "import time; time.sleep(60)", "--timeout", "0.5")
    assert (done.returncode, "still running after 0.5 s" in done.stdout) == (3, True)


@pytest.mark.parametrize("code", ["import shutil; shutil.rmtree('out')", "open('out/best', 'wb')"])
def test_a_script_is_stopped_before_it_harms_a_checkpoint(tmp_path, code):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "best").write_bytes(zipped := b"PK\x03\x04 as torch.save begins")
    done = check_code(tmp_path, code)
    assert (done.returncode, "the script was stopped as it was about to" in done.stdout) == (3, True)
    assert (tmp_path / "out" / "best").read_bytes() == zipped


@needs_deepspeed
@pytest.mark.skipif(not os.environ.get("DS_GRADFIX_TEST_CHECKS"), reason="slow; set DS_GRADFIX_TEST_CHECKS")
def test_a_hugging_face_script_under_deepspeeds_launcher_from_the_wheel(installed, tmp_path):  # noqa: F811
    pytest.importorskip("accelerate")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = installed.python, Path(sysconfig.get_path("scripts"), "deepspeed"), "--include", "localhost:0,1"
    script = shutil.copy(SCRIPTS / "hugging_face.py", tmp_path)
    command = *launcher, "--master_addr", "127.0.0.1", "--master_port", port, script
    # Another release of DeepSpeed may be on the path, but the plugin must come from the wheel.
    path = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(each, "deepspeed").is_dir()]
    variables = {**ON_THE_CPU, "LOCAL_SIZE": "2", "PYTHONPATH": os.pathsep.join(path)}
    done = run(
        installed.folder / "bin" / "ds-gradfix",
        "check",
        "--timeout",
        "280",
        "--",
        *command,
        cwd=tmp_path,
        check=False,
        **variables,
    )
    print(done.stderr, done.stdout, sep="\n")
    assert (done.returncode, "patched  match: 21 parameters in steps 1 to 3" in done.stdout) == (0, True)
    if release_is("==0.18.4"):
        assert "stock    MISMATCH in step 1" in done.stdout
        assert "patches that acted: zero-offload-accumulation" in done.stdout
    assert not list((tmp_path / "out").glob("*"))
