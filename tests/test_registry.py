"""The registry's rules, on a toy framework."""

import pickle
import sys
import types

import pytest

from ds_gradfix import PatchError, State
from ds_gradfix.registry import Framework, NotNeeded, Patch, Registry, Selection, shape
from ds_gradfix.registry.releases import may_hold

TOY = Framework("toy", "toy", "unused", newest_tested="2.0")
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


def plus_one(edits):
    toy = sys.modules["toy"]
    shape.expect(toy, "scale", uses=["FACTOR"], takes=["x"])
    edits.wrap(toy, "scale", lambda original, x: original(x) + 1)


def patch(install=plus_one, id="plus-one", affected="", **options):
    return Patch(id, "it is one too small", affected, install, **options)


def registry_of(*patches, **selection):
    registry = Registry([TOY], lambda name: name in sys.modules, lambda framework: list(patches))
    registry.select(Selection(**selection))
    return registry


def states(registry):
    return [row.state for row in registry.status()]


def turn_off(registry):
    registry.select(Selection(off_because="test"))


def test_waits_for_the_import(module):
    registry = registry_of(patch())
    assert states(registry) == [State.PENDING]
    toy = module("toy", SOURCE)
    registry.refresh()
    assert (states(registry), toy.scale(1)) == ([State.APPLIED], 3)


def test_applying_twice_is_applying_once(toy):
    registry_of(patch()).select(Selection())
    assert toy.scale(1) == 3


def test_aliases_and_defaults_are_patched_and_restored(toy, module):
    user, stock = module("user", "from toy import scale as renamed"), toy.scale
    registry = registry_of(patch())
    assert (user.renamed(1), toy.with_defaults(1)) == (3, (3, 3))
    turn_off(registry)
    assert toy.scale is user.renamed is toy.with_defaults.__defaults__[0] is stock
    assert toy.with_defaults.__kwdefaults__["keyword"] is stock


def test_tables_of_the_class_and_its_subclasses(toy):
    stock = toy.Engine.step
    registry = registry_of(patch(lambda edits: edits.wrap(toy.Engine, "step", lambda original, self: "patched")))

    class Late(toy.Engine):
        TABLE = toy.Engine.TABLE.copy()

    tables = [kind.TABLE for kind in (toy.Engine, toy.Child, Late)]
    assert [table["step"](None) for table in tables] == ["patched"] * 3
    turn_off(registry)
    assert toy.Child.TABLE["step"] is stock
    assert Late.TABLE["step"](None) == "stock"
    registry.select(Selection())
    assert [table["step"](None) for table in tables] == ["patched"] * 3


def test_static_and_inherited_methods(toy):
    def install(edits):
        edits.wrap(toy.Engine, "static", lambda original: original().upper())
        edits.wrap(toy.Child, "step", lambda original, self: original(self) + "!")

    registry = registry_of(patch(install))
    toy.Engine.step = lambda self: "changed later"
    assert (toy.Engine().static(), toy.Child().step()) == ("STOCK", "changed later!")
    turn_off(registry)
    assert "step" not in vars(toy.Child)
    assert toy.Engine().static() == "stock"


def test_a_failed_install_leaves_nothing(toy):
    def install(edits):
        plus_one(edits)
        edits.set(toy, "extra", 1)
        raise KeyError("half-way")

    stock = toy.scale
    (row,) = registry_of(patch(install)).status()
    assert (row.state, toy.scale, hasattr(toy, "extra")) == (State.UNRECOGNISED, stock, False)
    assert "half-way" in row.reason


def test_undo_keeps_a_neighbours_wrapper_and_stops_acting(toy):
    registry = registry_of(patch())
    ours = toy.scale
    theirs = toy.scale = lambda x: 10 * ours(x)
    turn_off(registry)
    assert toy.scale is theirs
    assert toy.scale(1) == 20


def test_layers_come_off_in_any_order(toy):
    stock = toy.scale
    registry = registry_of(patch(), patch(id="again"))
    assert toy.scale(1) == 4
    registry.select(Selection(disable=frozenset({"plus-one"})))
    assert toy.scale(1) == 3
    turn_off(registry)
    assert toy.scale is stock


def test_wraps_a_neighbours_wrapper(toy, module):
    module("profiler", "import toy\ndef wrap(f):\n return lambda *a: f(*a) * 10\ntoy.scale = wrap(toy.scale)")
    assert states(registry_of(patch())) == [State.APPLIED]
    assert toy.scale(1) == 21


def test_a_replaced_target_is_a_conflict_that_names_the_other_party(toy, module):
    module("rival.trainer", "import toy\ntoy.scale = lambda x: 0")
    (row,) = registry_of(patch()).status()
    assert row.state is State.CONFLICT
    assert "rival.trainer" in row.reason


def test_a_fork_is_unrecognised_and_an_error_when_strict(module):
    module("toy", "def scale(x): return x + x")
    assert states(registry_of(patch())) == [State.UNRECOGNISED]
    with pytest.raises(PatchError, match=r"plus-one is unrecognised.*FACTOR"):
        registry_of(patch(), strict=True)


def test_a_patch_can_find_the_fix_in_place(toy):
    def install(edits):
        raise NotNeeded("fixed")

    assert states(registry_of(patch(install), strict=True)) == [State.NOT_NEEDED]


def test_a_patch_is_off_without_what_it_requires(toy):
    patches = patch(), patch(id="second", requires=("plus-one",))
    assert states(registry_of(*patches, disable=frozenset({"plus-one"}))) == [State.DISABLED] * 2


def test_an_optional_patch_needs_enabling(toy):
    assert states(registry_of(patch(default=False))) == [State.DISABLED]
    assert states(registry_of(patch(default=False), enable=frozenset({"plus-one"}))) == [State.APPLIED]


def test_a_newer_release_is_patched_if_recognised_and_says_so(toy):
    toy.__version__ = "3.0"
    (row,) = registry_of(patch(affected=">=1")).status()
    assert (row.state, "untested" in row.reason) == (State.APPLIED, True)
    assert states(registry_of(patch(affected="<3"))) == [State.NOT_NEEDED]


def test_patched_functions_pickle(toy):
    registry_of(patch())
    assert pickle.loads(pickle.dumps(toy.scale)) is toy.scale


@pytest.mark.parametrize(
    ("version", "held"),
    [
        *((version, True) for version in ("1.2", "1.2.0.dev3", "1.2rc1", "1.3+abc", "2.0.post1", "0.0.0", "odd", None)),
        *((version, False) for version in ("1.1.9", "1.4.dev0", "1.4+abc", "2.1")),
    ],
)
def test_release_ranges(version, held):
    assert may_hold(">=1.2,<1.4 || ==2.0", version) is held
