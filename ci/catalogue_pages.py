"""The facts at the top of each patch's page, from the registry, the fixtures, the tests and the support table."""

from __future__ import annotations

import functools
import re
import sys
from pathlib import Path

from ds_gradfix.activation import REGISTRY
from ds_gradfix.fixes import MEGATRON, NEURON
from ds_gradfix.registry import Framework, Patch
from ds_gradfix.verify.fixture import Fixture, fixtures_of

ROOT = Path(__file__).resolve().parent.parent
RUNS_EVERY_FIXTURE = ROOT / "tests" / "fixes" / "test_fixtures.py"


def cell(text: str) -> str:
    return text.replace("|", "\\|")


def link(text: str, path: Path) -> str:
    """From a page in a folder of the project's root."""
    return f"[{text}](../{path.relative_to(ROOT).as_posix()})"


def releases(affected: str) -> str:
    return f"`{cell(affected)}`" if affected else "all"


@functools.cache
def _our_modules() -> list[tuple[Path, dict]]:
    for framework in REGISTRY.frameworks:  # which imports the patches and the fixtures
        REGISTRY.patches(framework)
        fixtures_of(framework)
    modules = [module for name, module in sorted(sys.modules.items()) if name.startswith("ds_gradfix.")]
    return [(Path(module.__file__).resolve(), vars(module)) for module in modules]


def code_of(patch: Patch) -> Path:
    path = next(path for path, names in _our_modules() if "PATCH" in names and names["PATCH"].id == patch.id)
    return path.parent if path.stem == "__init__" else path


def fixtures_for(framework: Framework, patch: Patch) -> list[tuple[Fixture, Path]]:
    proofs = [fixture for fixture in fixtures_of(framework) if patch.id in (fixture.proves, fixture.speeds)]
    files = {id(fixture): path for path, names in _our_modules() for fixture in names.get("FIXTURES", ())}
    return [(fixture, files[id(fixture)]) for fixture in proofs]


@functools.cache
def _test_sources() -> dict[Path, str]:
    """The project's own tests name every id."""
    paths = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if path.parent.name != "project")
    return {path: path.read_text() for path in paths}


def area_tests(patch: Patch) -> Path:
    """The folder of the tests that mirrors the patch's, or else the file that runs its fixtures."""
    mirror = ROOT / "tests" / code_of(patch).relative_to(ROOT / "ds_gradfix")
    folders = {path.parent for path in _test_sources()}
    folder = next(each for each in mirror.parents if each in folders)
    return RUNS_EVERY_FIXTURE if folder == RUNS_EVERY_FIXTURE.parent else folder


def _tests(patch: Patch) -> str:
    naming = [path for path, source in _test_sources().items() if f'"{patch.id}"' in source]
    paths = dict.fromkeys([*[RUNS_EVERY_FIXTURE] * patch.mends, area_tests(patch), *naming])
    return ", ".join(link(path.relative_to(ROOT / "tests").as_posix(), path) for path in paths)


def _what_has_run(framework: Framework, patch: Patch, fixtures: list[Fixture]) -> str:
    row = rf"^\| \[{patch.id}\]\S* \| ([^|]+) \|"
    spans = re.findall(row, (ROOT / "docs" / "support.md").read_text(), re.M)
    shown_on = next((span for span in spans if span != "-"), "")
    if framework is NEURON:
        return "[On the CPU](neuron-recv-requires-grad.md#what-has-run). Not on Trainium."
    where = "on CPU ranks with gloo"
    if fixtures and all(fixture.races_on for fixture in fixtures):
        where = "on [the emulated device](../docs/emulator.md)"
    elif framework is MEGATRON:
        where += " and [stand-ins for CUDA](../docs/megatron.md)"
    return f"{f'[{shown_on}](../docs/support.md)' if shown_on else 'The tests'}, {where}"


def _retirement(framework: Framework, patch: Patch) -> str:
    if patch.fixed_in:
        return f"Fixed in {patch.fixed_in}. The patch goes when the releases before it are no longer supported."
    return f"Still {'needed' if patch.mends else 'of use'} on {framework.newest_tested}"


def facts_table(framework: Framework, patch: Patch) -> str:
    fixtures, code = fixtures_for(framework, patch), code_of(patch)
    others = "".join(f", with {other.name} {releases(affected)}" for other, affected in patch.only_with)
    facts = {
        "Releases": f"{framework.name} {releases(patch.affected)}{others}".replace(" all", ", all"),
        "Retirement": _retirement(framework, patch),
        "Has run": _what_has_run(framework, patch, [fixture for fixture, _ in fixtures]),
        "Requires": ", ".join(f"[{other}]({other}.md)" for other in patch.requires),
        "Code": link(code.relative_to(ROOT / "ds_gradfix" / "fixes").as_posix(), code),
        "Fixtures": ", ".join(link(fixture.name, path) for fixture, path in fixtures),
        "Tests": _tests(patch),
    }
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {text} |" for name, text in facts.items() if text)])
