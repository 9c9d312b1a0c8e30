"""Install the package outside the checkout, as users do."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from support import CHECKOUT

SHIPPED = ["ds_gradfix", "_ds_gradfix_boot", "ds_gradfix.pth", "pyproject.toml", "README.md", "LICENSE"]


def run(*command, cwd, check=True, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DS_GRADFIX")}
    command = [str(part) for part in command]
    done = subprocess.run(
        command, cwd=cwd, env={**environment, **variables}, capture_output=True, text=True, timeout=600
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Environment:
    """A new virtual environment that sees this one's frameworks, but not its .pth files."""

    def __init__(self, folder):
        venv.create(folder)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.site = next(folder.glob("lib/*/site-packages"))
        (self.site / "frameworks.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, *arguments):
        self.run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", *arguments)
        return self

    def run(self, *arguments, **options):
        return run(self.python, *arguments, cwd=self.folder, **options)

    def train(self, *jobs, through=(), **variables):
        script = shutil.copy(CHECKOUT / "tests" / "unedited_script.py", self.folder)
        done = self.run(*through, script, *(f"{form}={json.dumps(extra)}" for form, extra in jobs), **variables)
        results = [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]
        assert len(results) == len(jobs), done.stdout + done.stderr
        return results, done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("repository")
    for name in SHIPPED:
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, folder / name)
    shutil.copy(CHECKOUT / ".gitignore", folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ".", cwd=repository)
    return next(repository.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("installed")).install(wheel)
