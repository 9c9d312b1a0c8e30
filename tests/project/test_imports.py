"""Imports point one way. Read from the source, so those inside functions count too."""

import ast
import collections
import importlib.util
import re

import graphlib
import pytest
from support import CHECKOUT

from ds_gradfix.fixes import FRAMEWORKS

SOURCE, BOOT = CHECKOUT / "ds_gradfix", CHECKOUT / "_ds_gradfix_boot"
# Each may import those in the rows above its own.
LAYERS = [
    {"errors", "log", "containers"},
    {"variables"},
    {"registry", "views", "throwaway"},
    {"peers"},
    {"boundary"},
    {"fixes"},
    {"checking"},
    {"activation"},
    {"verify"},
    {"cli"},
    {"__main__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
FILES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (*SOURCE.rglob("*.py"), *BOOT.glob("*.py"))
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
    """The boot package's `__init__` loads its other modules late, and they use what it defines."""
    graphlib.TopologicalSorter({name: others - {BOOT.name} for name, others in IMPORTS.items()}).prepare()


def test_the_boot_package_imports_nothing_of_the_plugin():
    assert [pair for pair in OURS if pair[0].startswith(BOOT.name) and not pair[1].startswith(BOOT.name)] == []


def test_a_part_imports_only_those_beneath_it():
    inside = [pair for pair in OURS if all(name.startswith("ds_gradfix.") for name in pair)]
    between_parts = [pair for pair in inside if part(pair[0]) != part(pair[1])]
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


def test_a_public_class_name_means_one_thing():
    nodes = (node for path in FILES.values() for node in ast.parse(path.read_text()).body)
    names = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_only_the_views_test_for_the_class_of_an_optimizer_wrapper():
    names = r"DeepSpeedZe[rR]oO|B?FP?16_\w*Optimizer|DummyOptim|MiCS|ZenFlow|SuperOffload"
    test = re.compile(rf"(isinstance|issubclass|type)\(.*({names})|({names}).*type\(")
    outside = [path for name, path in FILES.items() if not name.startswith("ds_gradfix.views")]
    assert [line for path in outside for line in path.read_text().splitlines() if test.search(line)] == []
