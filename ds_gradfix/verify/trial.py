"""Run one fixture, stock or patched, and give a verdict."""

from __future__ import annotations

import functools
import gc
import importlib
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
    """Which patches a run has."""

    on: bool = True
    disable: tuple[str, ...] = ()


STOCK, PATCHED = Plugin(on=False), Plugin()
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
def preload(framework: Framework) -> None:
    """Import, in this process, what every forked rank would otherwise import for itself."""
    gc.disable()  # collecting would take a quarter of the imports' time
    try:
        suite_of(framework).preload()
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
    if plugin.on:
        activation.apply(disable=plugin.disable)
    else:
        activation.revert()
    suite_of(framework).prepare(device)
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


_nccl_refusals: dict[tuple[int, bool], str] = {}  # by ranks and eagerness; empty where NCCL was seen to work


def _refusal_of_nccl(world: int, eager: bool) -> str:
    """After a failure: whether NCCL fails on its own too, so that neither the framework nor a patch is to blame."""
    import torch

    if (world, eager) not in _nccl_refusals:
        try:
            run_ranks(gpus.talk_through_nccl, world, device="cuda", eager=eager)
            reason = ""
        except RanksFailed as failure:
            reason = gpus.refusal(world, torch.cuda.device_count(), eager, str(failure), failure.output)
        _nccl_refusals[world, eager] = reason
    return _nccl_refusals[world, eager]


def nccl_refusals() -> list[str]:
    return [reason for reason in _nccl_refusals.values() if reason]


def _verdict_on(failure: RanksFailed, fixture: Fixture, device: str, eager: bool) -> Verdict:
    if fixture.refusal and fixture.refusal in str(failure):
        return Verdict("refused", str(failure), output=failure.output)
    gap = _gap_in_old_torch(str(failure), device)
    if gap := gap or (_refusal_of_nccl(fixture.ranks, eager) if device == "cuda" else ""):
        return Verdict("unsupported", gap)
    return Verdict("hang" if isinstance(failure, RanksHung) else "crash", str(failure), output=failure.output)


def run_fixture(
    framework: Framework,
    fixture: Fixture,
    plugin: Plugin = PATCHED,
    device: str = "cpu",
    fresh: bool = False,
    eager: bool = False,
) -> Verdict:
    if device == "cuda" and (gap := _nccl_refusals.get((fixture.ranks, eager)) or (eager and gpus.why_not_eager())):
        return Verdict("unsupported", gap)
    # A new interpreter finds the fixture by name, since fixtures hold lambdas, which do not pickle.
    work = functools.partial(_measure, framework, fixture.name if fresh or device == "cuda" else fixture)
    try:
        comparisons = on_ranks(framework, work, fixture.ranks, plugin, device, fresh=fresh, eager=eager)
    except RanksFailed as failure:
        return _verdict_on(failure, fixture, device, eager)
    worst, digests = max(comparisons), tuple(comparison.digest for comparison in comparisons)
    if worst.error <= fixture.tolerance:
        return Verdict("ok", error=worst.error, digests=digests)
    return Verdict("wrong", f"{worst.where} is off by {worst.error:.2g} of its size", worst.error, digests)
