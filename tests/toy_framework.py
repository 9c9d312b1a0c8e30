"""A toy framework, and a registry of patches for it."""

import sys
import types

import pytest

from ds_gradfix.registry import Framework, Handler, Patch, Registry, Seam, Selection

TOY = Framework("toy", "toy", "unused", newest_tested="2.0", entry_points=("toy:Engine.static",))
SOURCE = """
def scale(x):
    return x * FACTOR
FACTOR = 2
def with_defaults(x, function=scale, *, keyword=scale):
    return function(x), keyword(x)
class Engine:
    def step(self):
        return "stock"
    @staticmethod
    def static():
        return "stock"
    TABLE = {"step": step}
class Child(Engine):
    TABLE = {**Engine.TABLE}
"""


@pytest.fixture
def module(monkeypatch):
    def make(name, source):
        made = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, made)
        exec(source, vars(made))
        return made

    return make


@pytest.fixture
def toy(module):
    return module("toy", SOURCE + "__version__ = '1.5'")


SCALE, STEP = Seam("toy:scale", order=("times-ten", "plus-one")), Seam("toy:Engine.step")


def patch(id="plus-one", affected="", **options):
    options.setdefault("probe", lambda: SCALE.expect(uses=["FACTOR"], takes=["x"]))
    options.setdefault("handlers", (Handler(SCALE, lambda original, x: original(x) + 1),))
    return Patch(id, "it is one too small", affected, **options)


def times_ten(**options):
    return patch("times-ten", handlers=(Handler(SCALE, lambda original, x: original(x) * 10),), **options)


def registry_of(*patches, **selection):
    registry = Registry([TOY], lambda name: name in sys.modules, lambda framework: list(patches))
    registry.select(Selection(**selection))
    return registry


def states(registry):
    return [row.state for row in registry.status()]


def turn_off(registry):
    registry.select(Selection(off_because="test"))


def without(registry, *ids, **selection):
    registry.select(Selection(disable=frozenset(ids), **selection))
