"""What a fixture is, and where the shipped ones are found."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
from types import ModuleType
from typing import TYPE_CHECKING, Callable, Iterable, NamedTuple

from ..registry import Framework
from ..registry.releases import installed_version, may_hold
from . import compiled_ops

if TYPE_CHECKING:
    import torch

    from .compare import Row


class Fixture(NamedTuple):
    name: str
    proves: str  # the patch without which it fails; empty for a job that must not change where stock is right
    run: Callable[[torch.device], Iterable[Row]]  # on every rank: its gradients or updates beside the reference's
    ranks: int = 2
    tolerance: float = 1e-4
    fails_on: str = ""  # narrows the patch's range, if this fixture shows the fault on part of it only
    hidden_on: str = ""  # where stock passes, because a fault that another patch mends keeps it from the faulty code
    runs_on: str = ""  # the releases that have the features it uses
    runs_on_cpu: str = ""  # the releases whose CPU support is enough for it
    needs_modules: tuple[str, ...] = ()
    cpu_only: bool = False
    refusal: str = ""  # if there is no right answer: text that the patched run's error must hold
    needs_op: str = ""  # one of DeepSpeed's compiled ops, such as "CPUAdam"
    gpu_only: bool = False
    races_on: str = ""  # if the fault is a race between streams: the releases on which the emulated device shows it
    tries_the_check: bool = False
    speeds: str = ""  # the speed patch with which it costs the host less

    def is_hidden_on(self, version: str | None) -> bool:
        return bool(self.hidden_on) and may_hold(self.hidden_on, version)

    def obstacle(self, framework: Framework, device: str = "cpu", gpus: int = 0) -> str:
        """Why the fixture cannot run here, or nothing."""
        version = installed_version(framework)
        if not may_hold(self.runs_on, version):
            return f"needs {framework.name} {self.runs_on}"
        if device == "cpu" and not may_hold(self.runs_on_cpu, version):
            return f"on the CPU it needs {framework.name} {self.runs_on_cpu}"
        if device == "cuda" and self.cpu_only:
            return "runs on the CPU only"
        if device == "cpu" and self.gpu_only:
            return "runs on a GPU only"
        if device == "cuda" and not gpus:
            return "needs a GPU"
        if missing := [name for name in self.needs_modules if not is_installed(name)]:
            return f"needs {', '.join(missing)}"
        return compiled_ops.obstacle(self.needs_op, device) if self.needs_op else ""


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def suite_of(framework: Framework) -> ModuleType:
    """The framework's fixture package.

    It may define `preload()`, which does more slow imports before the ranks are forked, and `prepare(device)`, which
    runs first on each rank. Each of its modules may define `FIXTURES`.
    """
    return importlib.import_module(f"{__package__}.fixtures.{framework.patches.rpartition('.')[2]}")


def fixtures_of(framework: Framework) -> list[Fixture]:
    """Imports torch, but not the framework."""
    suite = suite_of(framework)
    names = sorted(name for _, name, _ in pkgutil.iter_modules(suite.__path__))
    modules = [importlib.import_module(f"{suite.__name__}.{name}") for name in names]
    return [fixture for module in modules for fixture in getattr(module, "FIXTURES", ())]
