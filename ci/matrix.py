"""Install each supported release beside the others, and check every patch's declared range against it.

Run it with the project's interpreter: `ci/setup && .venv/bin/python ci/matrix.py`.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from matrix_releases import CURRENT, NEWEST, RELEASES, Release, Stack, covering_set, patches_applied_on
from matrix_table import support_page

from ds_gradfix.activation import REGISTRY
from ds_gradfix.verify.fixture import fixtures_of

ROOT = Path(__file__).resolve().parent.parent
SECONDS_A_RELEASE = 1800
EMULATOR = ROOT / "tests" / "stand_ins" / "emulated_cuda"
_EMULATOR_IS_UNAVAILABLE = 77
_NOT_INHERITED = ("DS_GRADFIX", "DS_ACCELERATOR")
_installing = threading.Lock()


def _call(*command: Any, **variables: str) -> None:
    # With DS_ACCELERATOR=cpu, old releases import torch while they are built, and pip's isolated build has none.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    environment.update(OMP_NUM_THREADS="1", **variables)
    subprocess.run(list(map(str, command)), env=environment, check=True, capture_output=True, timeout=SECONDS_A_RELEASE)


def _interpreter(version: str) -> Path:
    from_pyenv = sorted(
        Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob(f"versions/{version}.*/bin/python")
    )
    found = from_pyenv[-1] if from_pyenv else shutil.which(f"python{version}")
    if found is None:
        raise FileNotFoundError(f"python{version} is neither on PATH nor in pyenv")
    return Path(found)


def _python_for(stack: Stack, cache: Path) -> Path:
    if not stack.python:
        return Path(sys.executable)
    folder = (cache / f"python{stack.python}").resolve()
    with _installing:
        if not (folder / "ready").exists():
            _call(_interpreter(stack.python), "-m", "venv", folder)
            _call(folder / "bin" / "python", "-m", "pip", "install", "wheel", *stack.packages)
            (folder / "ready").touch()
    return folder / "bin" / "python"


def _install(release: Release, python: Path, cache: Path) -> list[Path]:
    """The folders to put on the search path."""
    if release.version == "installed":
        return []
    folder, partial = cache / str(release), cache / f"{release}.partial"
    if release.version == "newest":
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        shutil.rmtree(partial, ignore_errors=True)
        wanted = release.framework if release.version == "newest" else f"{release.framework}=={release.version}"
        _call(python, "-m", "pip", "install", "--no-deps", "--target", partial, wanted)
        partial.rename(folder)
    return [folder]


@functools.lru_cache(maxsize=None)
def _race_patches() -> set[str]:
    """No numbers show their faults, so the emulated cuda device has to."""
    return {each.proves for framework in REGISTRY.frameworks for each in fixtures_of(framework) if each.races_on}


@functools.lru_cache(maxsize=None)
def _can_emulate() -> bool:
    """If not, the emulator prints why."""
    return subprocess.run([sys.executable, EMULATOR, "true"]).returncode != _EMULATOR_IS_UNAVAILABLE


def _races_to_run(release: Release, options: argparse.Namespace) -> set[str]:
    """The emulator is slow to start, so the whole matrix uses it only where some such patch's range begins or ends."""
    if release.stack is not CURRENT:
        return set()
    line = [each for each in RELEASES if each.framework == release.framework and each.stack is CURRENT]
    if release in line[1:-1] and not (options.quick or options.patch):
        near = line[line.index(release) - 1 : line.index(release) + 2]
        if len({frozenset(patches_applied_on(each) & _race_patches()) for each in near}) == 1:
            return set()
    return _race_patches()


def problems_in(report: dict[str, Any]) -> list[str]:
    found = [f"{name}: {patch['problem']}" for name, patch in report.get("patches", {}).items() if patch["problem"]]
    return [report["failure"]] if "failure" in report else found


def _beyond_the_tests(release: Release) -> set[str]:
    """The patches that this release needs, and the tests' own environment does not."""
    return patches_applied_on(release) - patches_applied_on(Release(release.framework, "installed"))


def check(release: Release, options: argparse.Namespace) -> dict[str, Any]:
    saved = options.cache / "reports" / f"{release}-{release.stack.python or 'current'}.json"
    known = json.loads(saved.read_text())["patches"] if options.resume and saved.exists() else {}
    ids = [patch.id for owner, patch in REGISTRY.all_patches() if owner.name == release.framework and patch.mends]
    wanted = [name for name in ids if name in (options.patch or ids)]
    if options.quick:
        wanted = [name for name in wanted if name in _beyond_the_tests(release)]
    to_run = [name for name in wanted if name not in known or known[name]["problem"] or options.patch]
    try:
        if to_run:
            python = _python_for(release.stack, options.cache)
            search_path = os.pathsep.join(map(str, [ROOT, *_install(release, python, options.cache)]))
            probe = [python, ROOT / "ci" / "matrix_probe.py", release.framework, saved, *to_run]
            _call(*probe, *["--every-fixture"] * options.quick, PYTHONPATH=search_path, DS_ACCELERATOR="cpu")
            if (races := _races_to_run(release, options).intersection(to_run)) and _can_emulate():
                script = ROOT / "ci" / "matrix_races.py"
                _call(python, EMULATOR, python, script, release.framework, saved, *races, PYTHONPATH=search_path)
            if options.quick and release == max(covering_set(), key=lambda each: len(_beyond_the_tests(each))):
                combinations = [ROOT / "tests" / "fixes" / "test_combinations.py", "-k", release.framework]
                _call(python, "-m", "pytest", "-q", *combinations, PYTHONPATH=search_path, DS_ACCELERATOR="cpu")
        report = json.loads(saved.read_text())
        report["patches"] = {**known, **report["patches"]}
        saved.write_text(json.dumps(report))
        report["patches"] = {name: report["patches"][name] for name in wanted}
    except (subprocess.SubprocessError, OSError) as error:
        output = b"".join(getattr(error, stream, None) or b"" for stream in ("stdout", "stderr"))
        report = {"failure": f"{error}\n{output.decode(errors='replace')[-3000:]}"}
    print(f"{release}: " + "\n  ".join(["FAILED", *problems_in(report)] if problems_in(report) else ["ok"]), flush=True)
    return report


def _never_run(releases: list[Release], reports: list[dict[str, Any]]) -> list[str]:
    """The patches that these releases were chosen for, and that none of them has shown to mend anything."""
    wanted = set().union(*map(_beyond_the_tests, releases))
    mended = {name for report in reports for name, patch in report["patches"].items() if patch["finding"] == "mended"}
    return sorted(wanted - mended - (set() if _can_emulate() else _race_patches()))


def _choose(options: argparse.Namespace, parser: argparse.ArgumentParser) -> list[Release]:
    owners = {patch.id: framework.name for framework, patch in REGISTRY.all_patches()}
    if unknown := [name for name in options.patch if name not in owners]:
        parser.error(f"no such patch: {unknown[0]}")
    releases = covering_set() if options.quick else NEWEST if options.newest else RELEASES
    if unknown := [name for name in options.releases if not any(str(r).startswith(name) for r in releases)]:
        parser.error(f"no listed release starts with {unknown[0]}")
    frameworks = {owners[name] for name in options.patch or owners}
    chosen = [r for r in releases if r.framework in frameworks and str(r).startswith(tuple(options.releases) or "")]
    if options.write and (chosen != RELEASES or options.patch):
        parser.error("--write needs the whole matrix")
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="*", help="only those that start so, such as deepspeed-0.18")
    parser.add_argument("--patch", action="append", default=[], help="only this patch; may be repeated")
    parser.add_argument("--quick", action="store_true", help="the covering set, in depth; every change runs it")
    parser.add_argument("--newest", action="store_true", help="the newest upstream releases, listed or not")
    parser.add_argument("--resume", action="store_true", help="keep what passed in earlier runs")
    parser.add_argument("--write", action="store_true", help="write docs/support.md if everything passes")
    parser.add_argument("--jobs", type=int, default=3, help="releases at once; some wait out a hang")
    parser.add_argument("--cache", type=Path, default=ROOT / ".releases", help="where releases are installed")
    options = parser.parse_args()
    releases = _choose(options, parser)
    options.cache = options.cache.absolute()
    (options.cache / "reports").mkdir(parents=True, exist_ok=True)
    _race_patches()  # which imports modules, and so had better not run in several threads
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        reports = list(pool.map(lambda release: check(release, options), releases))
    failed = sum(bool(problems_in(report)) for report in reports)
    print(f"matrix: {len(reports) - failed} passed, {failed} failed")
    if options.quick and not (failed or options.patch or options.releases) and (idle := _never_run(releases, reports)):
        print(f"matrix: no fixture could run for {', '.join(idle)}")
        return 1
    if options.write and not failed:
        sections: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for release, report in zip(releases, reports):
            sections.setdefault((release.framework, release.stack.remark), []).append(report)
        (ROOT / "docs" / "support.md").write_text(support_page(sections))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
