"""Imports point one way. Read from the source, so those inside functions count too."""

import ast
import importlib.util
from pathlib import Path

import graphlib
import pytest

from ds_gradfix.fixes import FRAMEWORKS

SOURCE = Path(__file__).resolve().parent.parent / "ds_gradfix"
# Each may import those in the rows above its own.
LAYERS = [
    {"errors", "log", "containers"},
    {"variables"},
    {"registry", "views", "throwaway"},
    {"peers"},
    {"boundary"},
    {"fixes"},
    {"checking"},
    {"activation", "auditing"},
    {"verify"},
    {"cli"},
    {"__main__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
FILES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imports_of(module):
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{each.name}" if f"{origin}.{each.name}" in FILES else origin for each in node.names)


IMPORTS = {module: set(imports_of(module)) for module in FILES}
OURS = [(module, other) for module in FILES for other in IMPORTS[module] if other in FILES]


def part(module):
    return module.split(".")[1]


def test_no_cycles():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_a_part_imports_only_those_beneath_it():
    between_parts = [pair for pair in OURS if "ds_gradfix" not in pair and part(pair[0]) != part(pair[1])]
    assert [(module, other) for module, other in between_parts if RANK[part(module)] <= RANK[part(other)]] == []


@pytest.mark.parametrize(("name", "known"), [("registry", ()), ("peers", ("torch",)), ("boundary", ("torch",))])
def test_the_lower_parts_know_no_framework(name, known):
    unknown = {framework.module.partition(".")[0] for framework in FRAMEWORKS} - set(known)
    imported = {other for module in FILES if module.startswith(f"ds_gradfix.{name}") for other in IMPORTS[module]}
    assert not unknown & {other.partition(".")[0] for other in imported}


def test_nothing_imports_a_patchs_internals():
    patches = [module for module, path in FILES.items() if "\nPATCH = " in path.read_text()]
    inside = lambda module, patch: f"{module}.".startswith(f"{patch}.")  # noqa: E731
    assert [pair for pair in OURS for patch in patches if inside(pair[1], patch) and not inside(pair[0], patch)] == []
