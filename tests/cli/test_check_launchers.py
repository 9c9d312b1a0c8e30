"""`ds-gradfix check` from a wheel, on an unedited Trainer script over the output folder of a finished run."""

import json
import os
import re
import shutil
import sysconfig
from pathlib import Path

import pytest
from command_support import ONE_RANK, SCRIPTS, contents, free_port, write_training
from installs import Environment
from jobs.strategies import release_is
from support import assert_in_the_manual, needs_deepspeed

pytestmark = [pytest.mark.slow, needs_deepspeed]
LAUNCHERS = {
    "deepspeed": "--include localhost:0,1 --master_addr 127.0.0.1 --master_port {port}",
    "torchrun": "--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
    "accelerate": "launch --use_deepspeed --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}",
}
# Another release of DeepSpeed may be on the path, but the plugin must come from the wheel.
RELEASE = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(each, "deepspeed").is_dir()]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_trainer_script_is_judged_and_its_finished_run_stays_as_it_was(installed, user, launcher):
    pytest.importorskip("accelerate")
    shutil.copy(SCRIPTS / "hugging_face.py", user.work)
    variables = {"LOCAL_SIZE": "2", "PYTHONPATH": os.pathsep.join(RELEASE)}

    def command(launcher, steps):
        options = LAUNCHERS[launcher].format(port=free_port()).split()
        return installed.python, Path(sysconfig.get_path("scripts"), launcher), *options, "hugging_face.py", steps

    finished = user.run(*command("torchrun", 2), **variables)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    before = contents(user.top)
    assert "work/out/checkpoint-2/trainer_state.json" in before

    check = installed.folder / "bin" / "ds-gradfix", "check", "--timeout=180", "--"
    done = user.run(*check, *command(launcher, 100), **variables)
    print(done.stderr, done.stdout, sep="\n")
    assert (done.returncode, "patched  match: 21 parameters in steps 1 to 3" in done.stdout) == (0, True)
    if release_is("==0.18.4"):
        assert "stock    MISMATCH in step 1" in done.stdout
        assert_in_the_manual("docs/check-command.md", done.stdout)
    for page in ("README.md", "docs/check.md"):
        assert_in_the_manual(page, "[ds_gradfix] check: " + re.search("patched  (.*)", done.stdout)[1])
    assert (contents(user.top) == before, user.processes()) == (True, [])


def test_an_install_that_only_pythonpath_finds_reaches_a_script_that_assigns_it(wheel, anyone):
    environment = Environment(anyone.top / "environment").install("--target", anyone.top / "target", wheel)
    write_training(anyone)
    before = contents(environment.site)
    line = f"PYTHONPATH=. {environment.python} train.py"
    command = environment.python, "-m", "ds_gradfix", "check", "--json", "--only=patched", "--", "sh", "-c", line
    done = anyone.run(*command, PYTHONPATH=anyone.top / "target", **ONE_RANK)
    assert (json.loads(done.stdout)["verdict"], contents(environment.site) == before) == ("match", True), done.stdout
