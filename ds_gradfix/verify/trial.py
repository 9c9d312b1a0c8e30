"""Run one fixture, stock or patched, and give a verdict."""

from __future__ import annotations

import functools
import gc
import importlib
import os
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from .. import activation
from ..fixes import TORCH
from ..registry import Framework
from ..registry.releases import installed_version, may_hold
from . import gpus
from .fixture import Fixture, fixtures_of, suite_of
from .ranks import RanksFailed, RanksHung, run_ranks

if TYPE_CHECKING:
    import torch

    from .compare import Comparison


class Plugin(NamedTuple):
    """Which patches a run has, and whether the default check."""

    on: bool = True
    disable: tuple[str, ...] = ()
    checks: bool = False


STOCK, PATCHED = Plugin(on=False), Plugin()
# The error's text, the releases of torch that raise it, whether only on the CPU, and what they lack.
_TORCH_GAPS = (
    ("Invalid scalar type", "<2.1", True, "bf16 on gloo"),
    ("not implemented for 'Half'", "<2.2", True, "fp16 arithmetic on the CPU"),
    ("has no attribute 'compiler'", "<2.1", False, "torch.compiler, which this ZeRO-3 uses"),
    ("does not have device mesh", "<2.2", False, "device meshes, which AutoTP uses"),
)


class Verdict(NamedTuple):
    result: str  # ok, refused (the error that the fixture asks for), wrong, crash, hang or unsupported
    detail: str = ""
    error: float | None = None
    digests: tuple[str, ...] = ()
    output: str = ""

    @property
    def right(self) -> bool:
        return self.result in ("ok", "refused")

    def __str__(self) -> str:
        return f"{self.result}: {self.detail}" if self.detail else self.result


@functools.lru_cache(maxsize=None)
def preload(framework: Framework, device: str = "cpu") -> None:
    """Import, in this process, what every forked rank would otherwise import for itself."""
    os.environ["DS_ACCELERATOR"] = device  # other frameworks' imports may bring DeepSpeed in
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or merely asking for a GPU would start CUDA
    gc.disable()  # collecting would take a quarter of the imports' time
    try:
        if hasattr(suite := suite_of(framework), "preload"):
            suite.preload()
        importlib.import_module(framework.module)
        for slow in ("torch._dynamo", "torch.fx.experimental.symbolic_shapes"):
            importlib.import_module(slow)
        gc.freeze()  # or each rank's first collection copies every page
    finally:
        gc.enable()


def on_ranks(
    framework: Framework,
    work: Callable[[torch.device], Any],
    world: int,
    plugin: Plugin = PATCHED,
    device: str = "cpu",
    **options: Any,
) -> list[Any]:
    """`run_ranks`, with the framework ready for this device and the chosen patches on."""
    if device == "cpu":
        preload(framework)
    return run_ranks(functools.partial(_prepared, framework, work, plugin, device), world, device=device, **options)


def _prepared(framework: Framework, work: Callable[[torch.device], Any], plugin: Plugin, device_type: str) -> Any:
    import torch

    device = torch.device("cuda", torch.cuda.current_device()) if device_type == "cuda" else torch.device("cpu")
    activation.CHECKS.by_default = plugin.checks
    if plugin.on:
        activation.apply(disable=plugin.disable)
    else:
        activation.revert()
    if hasattr(suite := suite_of(framework), "prepare"):
        suite.prepare(device)
    return work(device)


def _measure(framework: Framework, fixture: Fixture | str, device: torch.device) -> Comparison:
    from .compare import compare

    if isinstance(fixture, str):
        fixture = next(shipped for shipped in fixtures_of(framework) if shipped.name == fixture)
    return compare(fixture.run(device))


def _gap_in_old_torch(message: str, device: str) -> str:
    """Why this release of torch cannot run the fixture at all, with or without the patches."""
    version = installed_version(TORCH)
    for text, releases, cpu_only, lack in _TORCH_GAPS:
        if text in message and may_hold(releases, version) and (device == "cpu" or not cpu_only):
            return f"torch {version} lacks {lack}"
    return ""


def _result_of(failure: RanksFailed) -> str:
    return "hang" if isinstance(failure, RanksHung) else "crash"


def try_transport(world: int, gpu_count: int, transport: str) -> Verdict:
    """Try a transport on GPUs with nothing else, so that neither a framework nor a patch is to blame if it fails."""
    if transport == "eager" and (gap := gpus.why_not_eager()):
        return Verdict("unsupported", gap)
    try:
        run_ranks(gpus.talk, world, device="cuda", transport=transport, limit=gpus.TALK_LIMIT)
    except RanksFailed as failure:
        reason = gpus.refusal(world, gpu_count, transport, str(failure), failure.output)
        return Verdict(_result_of(failure), reason, output=failure.output)
    return Verdict("ok")


def _verdict_on(failure: RanksFailed, fixture: Fixture, device: str) -> Verdict:
    if fixture.refusal and fixture.refusal in str(failure):
        return Verdict("refused", str(failure), output=failure.output)
    if gap := _gap_in_old_torch(str(failure), device):
        return Verdict("unsupported", gap)
    return Verdict(_result_of(failure), str(failure), output=failure.output)


def run_fixture(
    framework: Framework,
    fixture: Fixture,
    plugin: Plugin = PATCHED,
    device: str = "cpu",
    fresh: bool = False,
    **options: Any,
) -> Verdict:
    """`options` are those of `run_ranks`."""
    # A new interpreter finds the fixture by name, since fixtures hold lambdas, which do not pickle.
    work = functools.partial(_measure, framework, fixture.name if fresh else fixture)
    if fixture.needs_op:  # ranks sleep, and would look hung, while the subprocesses run that load an op
        options["idle_limit"] = None
    try:
        comparisons = on_ranks(framework, work, fixture.ranks, plugin, device, fresh=fresh, **options)
    except RanksFailed as failure:
        return _verdict_on(failure, fixture, device)
    worst, digests = max(comparisons), tuple(comparison.digest for comparison in comparisons)
    if worst.error <= fixture.tolerance:
        return Verdict("ok", error=worst.error, digests=digests)
    return Verdict("wrong", f"{worst.where} is off by {worst.error:.2g} of its size", worst.error, digests)
