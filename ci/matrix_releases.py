"""The releases that the matrix knows, and the few of them that every change is checked on."""

from __future__ import annotations

from typing import NamedTuple

from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import Framework
from ds_gradfix.registry.releases import installed_version, may_hold


class Stack(NamedTuple):
    """An interpreter and what a release needs around it. With no `python`, the environment that runs this script."""

    python: str = ""
    packages: tuple[str, ...] = ()
    remark: str = ""  # set if its releases get a table of their own


_DEEPSPEED_NEEDS = ("einops", "hjson", "msgpack", "ninja", "psutil", "py-cpuinfo", "pydantic", "tqdm", "setuptools")
CURRENT = Stack()
PYTHON_312 = Stack("3.12", ("torch==2.14.1", "packaging", "psutil", "numpy", "triton"))
OLD = Stack("3.8", ("torch==2.0.1", "packaging", "numpy", *_DEEPSPEED_NEEDS), "on the oldest Python and torch")


class Release(NamedTuple):
    framework: str
    version: str  # "newest" is whatever pip finds; "installed" is the stack's own
    stack: Stack = CURRENT

    def __str__(self) -> str:
        return f"{self.framework}-{self.version}" + (f"-python{self.stack.python}" if self.stack.remark else "")


_DEEPSPEED_PATCH_LEVELS = {
    14: (4, 5),
    15: range(5),
    16: range(10),
    17: range(7),
    18: range(10),
    19: range(10),
    20: (2, 3, 4),
}
RELEASES = [
    *(Release("deepspeed", f"0.{minor}.{n}") for minor, levels in _DEEPSPEED_PATCH_LEVELS.items() for n in levels),
    Release("deepspeed", "0.16.7", OLD),
    *(
        Release("megatron-core", v)
        for v in ("0.9.0", "0.10.0", "0.11.0", "0.12.3", "0.13.1", "0.14.0", "0.15.3", "0.16.1")
    ),
    *(Release("megatron-core", v, PYTHON_312) for v in ("0.17.1", "0.18.2", "0.19.2", "0.20.1", "0.21.0")),
    Release("torch", "installed", OLD._replace(remark="")),
    Release("torch", "installed"),
    Release("tensor_parallel", "installed"),
    # Lightning's two packages hold the same code, so one stands for the past.
    *(Release("pytorch-lightning", v) for v in ("2.1.4", "2.3.3", "2.5.6", "installed")),
    Release("lightning", "installed"),
    Release("accelerate", "installed"),
    Release("transformers", "installed"),
]
NEWEST = [
    Release("deepspeed", "newest"),
    Release("megatron-core", "newest", PYTHON_312),
    Release("lightning", "newest"),
]


def _version_in(release: Release, framework: Framework) -> str | None:
    if framework.name == release.framework and release.version != "installed":
        return release.version
    pins = dict(package.split("==") for package in release.stack.packages if "==" in package)
    return pins.get(framework.name) or installed_version(framework)


def patches_applied_on(release: Release) -> set[str]:
    """Going by the declared ranges, which the matrix checks."""
    return {
        patch.id
        for framework, patch in REGISTRY.all_patches()
        if framework.name == release.framework
        and all(
            may_hold(releases, _version_in(release, other))
            for other, releases in ((framework, patch.affected), *patch.only_with)
        )
    }


def covering_set() -> list[Release]:
    """Few releases under which, together with the tests' own environment, every patch is applied at least once."""
    applied = {release: patches_applied_on(release) for release in RELEASES}
    missing = set().union(*applied.values())
    for framework in REGISTRY.frameworks:
        missing -= patches_applied_on(Release(framework.name, "installed"))
    chosen = []
    while missing:
        # First the patch that the fewest releases need: it leaves the least choice, and its release may serve others.
        rarest = min(sorted(missing), key=lambda name: sum(name in ids for ids in applied.values()))
        candidates = [release for release in reversed(RELEASES) if rarest in applied[release]]
        chosen.append(max(candidates, key=lambda release: (release.stack is CURRENT, len(applied[release] & missing))))
        missing -= applied[chosen[-1]]
    return sorted(chosen, key=RELEASES.index)
