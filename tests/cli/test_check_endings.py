"""A run of `ds-gradfix check` always ends, says why, and leaves no process, on this host or another."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from command_support import ONE_RANK, SCRIPTS, TRAIN, wait_until, write_training
from support import needs_deepspeed

from _ds_gradfix_boot.trial import OUTSIDE_THE_VIEW
from ds_gradfix.cli.check import processes, watch
from ds_gradfix.verify.fixture import is_installed

pytestmark = pytest.mark.slow


def python(user, code, *options, **variables):
    user.write("job.py", code)
    return user.check_shell(f"{sys.executable} job.py", *options, **variables)


def with_short_waits(user, *arguments):
    shorten = "watch._EXIT_SECONDS = watch._UNREACHED_SECONDS = processes._LAUNCHER_SECONDS = 1"
    assert watch._EXIT_SECONDS and watch._UNREACHED_SECONDS and processes._LAUNCHER_SECONDS
    code = f"from ds_gradfix import cli; from ds_gradfix.cli.check import processes, watch; {shorten}; cli.main()"
    done = user.run(sys.executable, "-c", code, "check", "--json", "--only=patched", *arguments, **ONE_RANK)
    return json.loads(done.stdout)["runs"]["patched"]


def test_a_failure_shows_the_first_error_and_keeps_the_whole_log(anyone):
    code = (
        "import atexit; print('began'); atexit.register(print, 'connection reset\\n' * 200); raise KeyError('no data')"
    )
    done = anyone.check("--", sys.executable, "-u", "-c", code)
    assert (done.returncode, done.stdout.count("failed: the job exited with code 1")) == (3, 2)
    assert done.stdout.count("first error: KeyError: 'no data'") == 2
    assert "  | Traceback (most recent call last):" in done.stdout
    logs = [Path(line.split(": ")[1]) for line in done.stdout.splitlines() if "the whole log: " in line]
    assert sorted(logs) == sorted(anyone.tmp.iterdir())
    assert [log.read_text().count("connection reset") for log in logs if log.read_text().startswith("began")] == [
        200
    ] * 2


@pytest.mark.parametrize(
    ("line", "first"),
    [
        ("echo 'ImportError: optional'; PYTHON -c 'raise KeyError(1)'", "KeyError: 1"),
        ("PYTHON -c 'raise KeyError(1)' > train.log 2>&1", "KeyError: 1"),
        (
            "PYTHON -c 'import absent'; PYTHON -c 'import sys; sys.modules[\"torch\"] = sys; raise KeyError(1)'",
            "KeyError: 1",
        ),
        ("PYTHON -c 'raise OSError(\"Connection reset by peer\")'; PYTHON -c 'raise KeyError(1)'", "KeyError: 1"),
        (
            'PYTHON -c \'import subprocess; subprocess.check_call(["cat", "data"])\'',
            "cat: data: No such file or directory",
        ),
        ("echo 'train.py: error: no --model'; seq 100; exit 2", "train.py: error: no --model"),
    ],
    ids=["after a warning", "redirected", "after a probe", "after a peer's", "of a program", "of argparse"],
)
def test_the_first_error_is_the_cause(user, line, first):
    assert user.check_shell(line.replace("PYTHON", sys.executable), LC_ALL="C")["first_error"] == first


def test_a_job_without_an_engine_is_not_checked(user):
    done = user.check("--only", "patched", "--", sys.executable, "-c", "pass")
    assert (done.returncode, "not checked: no DeepSpeed engine" in done.stdout) == (3, True)


def test_a_job_in_the_background_is_named_and_ended(user):
    run = user.check_shell("setsid sleep 300 & sleep 0.2")
    assert ("left `sleep 300` in the background" in run["reason"], user.processes()) == (True, [])


def test_a_job_that_ignores_signals_is_ended_at_the_timeout(user):
    run = with_short_waits(user, "--timeout=0.5", "--", "sh", "-c", "trap '' TERM; while :; do sleep 1; done")
    assert (run["reason"], user.processes()) == ("the job was still running after 0.5 s", [])


@pytest.mark.parametrize(
    ("update", "reason"),
    [("sgd.step()", "did not see the job's last 100 steps of SGD"), ("net.weight.data -= 0", "1000 backward passes")],
)
def test_a_job_that_trains_without_an_engine_is_ended(user, update, reason):
    build = "import torch\nnet = torch.nn.Linear(1, 1)\nsgd = torch.optim.SGD(net.parameters(), 0.1)"
    run = python(user, f"{build}\nwhile True: net(torch.ones(1)).sum().backward(); {update}", "--timeout=200")
    assert (run["verdict"], reason in run["reason"]) == ("not checked", True), run


@needs_deepspeed
def test_a_job_that_steps_past_its_engine_is_ended(user):
    write_training(user, "while True: engine.backward(engine(torch.ones(2, 4)).sum()); sgd.step()")
    assert (
        "did not see the job's last 10 steps of SGD" in user.check_shell(TRAIN, "--timeout=200", **ONE_RANK)["reason"]
    )


@pytest.mark.skipif(not is_installed("megatron.core"), reason="megatron-core is not installed")
def test_a_job_that_rechains_megatrons_optimizer_is_checked(user):
    run = user.check_shell(f"{sys.executable} {SCRIPTS / 'megatron_loop.py'} rechain", **ONE_RANK)
    assert (run["verdict"], run["checks"][-1]["steps"]) == ("match", [1, 2, 3]), run


def test_a_job_that_the_trial_does_not_reach_is_ended(user):
    packages = [each for each in sys.path if Path(each, "torch").is_dir()]
    code = f"import sys, time; sys.path += {packages}; import torch; time.sleep(300)"
    run = with_short_waits(user, "--timeout=200", "--", sys.executable, "-S", "-c", code)
    assert (run["verdict"], "which it did not reach" in run["reason"]) == ("not checked", True), run


def test_a_fork_of_a_process_that_was_reached_is_not_taken_for_such_a_job(user):
    run = with_short_waits(user, "--", sys.executable, "-c", "import os, time, torch; os.fork(); time.sleep(3.5)")
    assert "did not reach" not in run["reason"]


@needs_deepspeed
def test_a_rank_that_raises_and_cannot_exit_is_ended(user):
    write_training(user, "import threading; threading.Thread(target=time.sleep, args=[300]).start(); 1 / 0")
    run = with_short_waits(user, "--timeout=200", "--", *TRAIN.split())
    assert (run["reason"], run["first_error"]) == (
        "a rank raised, and the job did not end",
        "ZeroDivisionError: division by zero",
    )


PDSH = """
import json, os, socket, sys
link = socket.socket(socket.AF_UNIX)
link.connect("host.socket")
link.sendall(json.dumps(sys.argv).encode() + b"\\n")
while text := link.recv(4096):
    os.write(1, text)
"""


@contextlib.contextmanager
def another_host(user, rank_command):
    """Stand-in: as over ssh, its rank is no child of the check's and is outside the view. Gives the list of ranks."""
    ranks = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as link:
                    words = json.loads(link.makefile().readline())
                    if exports := next((word for word in words if word.startswith("export ")), ""):
                        line = ["sh", "-c", f"{exports} exec {rank_command}"]
                        ranks.append(subprocess.Popen(line, cwd=user.work, stdout=link, stderr=link))
                    else:  # the runner's request to end its ranks
                        ranks[0].kill()

    user.write("hosts", "first slots=1\nsecond slots=1\n")
    user.write("pdsh", f"#!{sys.executable}\n{PDSH}", 0o755)
    user.write("runner.py", "from deepspeed.launcher.runner import main\nmain()\n")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(user.work / "host.socket"))
        (user.work / "host.socket").chmod(0o777)
        server.listen()
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield ranks
        finally:
            server.shutdown(socket.SHUT_RDWR)
            for rank in ranks:
                rank.kill()
                rank.wait()


def start_on_two_hosts(user, *options, **variables):
    launch = "runner.py", "--hostfile", "hosts", "--no_ssh_check", "--master_addr", "127.0.0.1", "train.py"
    path = f"{user.work}:{os.environ['PATH']}"
    return user.start_check("--json", "--only=patched", *options, "--", *launch, PATH=path, **variables)


@needs_deepspeed
def test_deepspeeds_runner_gets_to_end_its_ranks_on_other_hosts(anyone):
    with another_host(anyone, "sleep 300") as ranks:
        check = start_on_two_hosts(anyone)
        wait_until(lambda: ranks)
        check.send_signal(signal.SIGINT)
        check.communicate(timeout=120)
        assert (check.returncode, ranks[0].wait(10)) == (130, -signal.SIGKILL)


@needs_deepspeed
def test_a_rank_outside_the_view_ends_before_its_script(user):
    with another_host(user, f"{sys.executable} -c \"open('ran', 'w')\"") as ranks:
        run = json.loads(start_on_two_hosts(user).communicate(timeout=200)[0])["runs"]["patched"]
        assert ranks[0].wait(10)
    assert (run["verdict"], "started outside the view" in run["reason"]) == ("failed", True), run
    assert not (user.work / "ran").exists()


def test_a_bash_script_runs_in_the_view_and_ends_at_once_outside_it(user):
    """Outside, it gets the trial's variables as it would from srun."""
    user.write("modules", "loaded=yes")
    user.write("job.sh", "touch ran; echo $loaded; echo $BASH_ENV")
    loaded, hook = user.check_shell("bash job.sh", BASH_ENV=user.work / "modules")["output"]
    outside = user.run("bash", "job.sh", BASH_ENV=hook)
    assert (loaded, outside.returncode, OUTSIDE_THE_VIEW in outside.stderr) == ("yes", 1, True)
    assert not (user.work / "ran").exists()


@needs_deepspeed
def test_in_place_a_rank_on_another_host_is_checked(user_without_view):
    write_training(user_without_view)
    variables = " ".join(f"{name}={value}" for name, value in ONE_RANK.items())
    with another_host(user_without_view, f"env {variables} {TRAIN}") as ranks:
        output = start_on_two_hosts(user_without_view, "--in-place").communicate(timeout=200)[0]
        assert (json.loads(output)["verdict"], ranks[0].wait(10)) == ("match", -signal.SIGKILL)
