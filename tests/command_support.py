"""Run `ds-gradfix check` as a user would: in a folder of their own, as root or as an ordinary user."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from support import CHECKOUT

from ds_gradfix.throwaway import linux

SCRIPTS = CHECKOUT / "tests" / "scripts"
ON_THE_CPU = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
ONE_RANK = {**ON_THE_CPU, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_SIZE": "1"}
ORDINARY_ID = 54321
TIME_LIMIT = 400


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def contents(folder):
    """All that a later job could notice."""
    return {
        str(path.relative_to(folder)): (
            path.lstat().st_mode,
            path.is_file() and (path.read_bytes(), path.stat().st_mtime),
        )
        for path in folder.rglob("*")
    }


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


def _open_the_way_to(own_folder):
    """And to Python, which may lie in root's home. In this process's own mounts, a closed folder holds only those."""
    needed = {Path(each).resolve() for each in (own_folder, sys.base_prefix, sys.prefix, *CHECKOUT.glob("*/"))}
    descriptors = {path: os.open(path, os.O_PATH) for path in needed if path.is_dir()}
    for path in sorted(descriptors):
        for closed in reversed(path.parents):
            if closed.exists() and not closed.stat().st_mode & 0o001:
                linux.mount_memory(str(closed))
                closed.chmod(0o755)
        if not path.exists():
            path.mkdir(parents=True)
            linux.bind(f"/proc/self/fd/{descriptors[path]}", str(path))


class User:
    """Has a `home`, a `work` folder in which commands run, and a `tmp`. Their parent, `top`, is not theirs if they are
    ordinary and the tests run as root."""

    def __init__(self, top, is_ordinary):
        self.top, self.is_ordinary = top, is_ordinary
        self.switches = is_ordinary and os.geteuid() == 0
        self.home, self.work, self.tmp = (top / name for name in ("home", "work", "tmp"))
        self.mounts = []  # (folder, mount point), for this user's commands alone
        self.group, self._started = ORDINARY_ID, []
        top.chmod(0o755)
        for folder in (self.home, self.work, self.tmp):
            self.make_folder(folder)

    def make_folder(self, folder):
        if not folder.exists():
            self.make_folder(folder.parent)
            folder.mkdir()
            self._own(folder)
        return folder

    def write(self, name, text="from the real run", mode=0o644):
        path = self.work / name
        self.make_folder(path.parent)
        path.write_text(text)
        path.chmod(mode)
        self._own(path)
        return path

    def _own(self, path):
        if self.switches:
            os.chown(path, ORDINARY_ID, ORDINARY_ID)

    def _become(self, then):
        if self.switches or self.mounts:
            linux.detach_mounts()
        for folder, mount_point in self.mounts:
            linux.bind(str(folder), str(mount_point))
        if self.switches:
            _open_the_way_to(self.top)
            os.chdir(self.work)
            os.setgroups([])
            os.setgid(self.group)
            os.setuid(ORDINARY_ID)
        then()

    def start(self, *command, prepare=lambda: None, **variables):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("DS_GRADFIX", "HF_", "XDG_"))
        }
        path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
        own = {
            "HOME": self.home,
            "TMPDIR": self.tmp,
            "USER": "tester",
            "PYTHONPATH": path,
            "PYTHONDONTWRITEBYTECODE": 1,
        }
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=self.work,
            env={name: str(value) for name, value in {**inherited, **own, **ON_THE_CPU, **variables}.items()},
            preexec_fn=functools.partial(self._become, prepare),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._started.append(process)
        return process

    def run(self, *command, **variables):
        process = self.start(*command, **variables)
        output, errors = process.communicate(timeout=TIME_LIMIT)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def start_check(self, *arguments, **variables):
        return self.start(sys.executable, "-m", "ds_gradfix", "check", *arguments, **variables)

    def check(self, *arguments, **variables):
        return self.run(sys.executable, "-m", "ds_gradfix", "check", *arguments, **variables)

    def check_shell(self, line, *options, **variables):
        """The patched run's part of the JSON report."""
        done = self.check("--json", "--only", "patched", *options, "--", "sh", "-c", line, **variables)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)["runs"]["patched"]

    def files(self):
        """Without the logs that failed runs keep."""
        return {name: found for name, found in contents(self.top).items() if not name.startswith("tmp/ds_gradfix-")}

    def processes(self):
        """Whatever still runs of this user's commands."""
        return [
            each
            for each in psutil.process_iter(["environ"])
            if (each.info["environ"] or {}).get("HOME") == str(self.home)
        ]

    def end_commands(self):
        for process in self._started:
            process.terminate()
            process.communicate(timeout=TIME_LIMIT)


@contextlib.contextmanager
def _user(is_ordinary, needs_view=True):
    if not is_ordinary and os.geteuid():
        pytest.skip("the tests do not run as root")
    user = User(Path(tempfile.mkdtemp(prefix="ds_gradfix-test-")).resolve(), is_ordinary)
    try:
        if needs_view and (reason := _why_the_system_forbids_the_view(is_ordinary)):
            pytest.skip(reason)
        yield user
    finally:
        user.end_commands()
        shutil.rmtree(user.top)


@functools.lru_cache
def _why_the_system_forbids_the_view(is_ordinary):
    """Asked of util-linux, so that a fault of ours cannot turn the tests off."""
    with _user(is_ordinary, needs_view=False) as user:
        overlay = "mount -t overlay overlay -o lowerdir=a,upperdir=b,workdir=c,userxattr,volatile a"
        script = f"mount -t tmpfs tmpfs $HOME && cd $HOME && mkdir a b c && {overlay}"
        try:
            done = user.run("unshare", "--mount", *["--map-root-user"] * is_ordinary, "sh", "-c", script)
        except (OSError, subprocess.SubprocessError) as error:
            return f"this system forbids the view: {error}"
    return f"this system forbids the view: {done.stderr.strip()}" if done.returncode else ""


@pytest.fixture(params=["root", "ordinary"])
def anyone(request):
    with _user(request.param == "ordinary") as user:
        yield user


@pytest.fixture
def user():
    """Whoever runs the tests."""
    with _user(os.geteuid() != 0) as user:
        yield user


@pytest.fixture
def user_without_view():
    """For what works on any system."""
    with _user(os.geteuid() != 0, needs_view=False) as user:
        yield user


@pytest.fixture
def guest():
    """An ordinary user, among files that the test can give to others."""
    if os.geteuid():
        pytest.skip("only root can give files to others")
    with _user(is_ordinary=True) as user:
        yield user


_TRAINING = """
import os, pathlib, shutil, signal, subprocess, sys, time, deepspeed, numpy, torch
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # stand-in: on the CPU it would compile C++
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
out, net = pathlib.Path("out"), torch.nn.Linear(4, 4)
sgd = torch.optim.SGD(net.parameters(), lr=0.1)
engine = deepspeed.initialize(model=net, optimizer=sgd, config={{"train_batch_size": 2}})[0]
{before}
for step in range(1, 6):
    engine.backward(engine(torch.randn(2, 4)).square().mean())
    engine.step()
{each_step}
print("trained to the end")
"""
TRAIN = f"{sys.executable} train.py"


def write_training(user, before="", each_step=""):
    """Five steps of DeepSpeed on one rank. Run it with TRAIN and ONE_RANK."""
    return user.write("train.py", _TRAINING.format(before=before, each_step=textwrap.indent(each_step, "    ")))
