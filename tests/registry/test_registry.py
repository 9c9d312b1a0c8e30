"""The registry's rules for installing and undoing, on a toy framework."""

import gc
import pickle
import sys

from toy_framework import SOURCE, STEP, patch, registry_of, states, times_ten, turn_off, without

from ds_gradfix import State
from ds_gradfix.registry import Field, Handler, Seam, Selection, Shared, event
from ds_gradfix.registry.records import drop_record


def test_waits_for_the_import(module):
    registry = registry_of(patch())
    assert states(registry) == [State.PENDING]
    toy = module("toy", SOURCE)
    registry.refresh()
    assert (states(registry), toy.scale(1)) == ([State.APPLIED], 3)


def test_applying_twice_is_applying_once(toy):
    registry_of(patch()).select(Selection())
    assert toy.scale(1) == 3


def test_a_finalizer_may_import_while_aliases_are_sought(toy, monkeypatch):
    for number in range(5000):  # more than Python keeps spare tuples for
        monkeypatch.setitem(sys.modules, f"earlier_{number}", None)
    imported, thresholds = [], gc.get_threshold()

    def import_one(*_):
        imported.append(f"late_{len(imported)}")
        sys.modules[imported[-1]] = None

    gc.callbacks.append(import_one)
    gc.set_threshold(100)
    try:
        registry_of(patch())
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(import_one)
        for name in imported:
            del sys.modules[name]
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
    registry = registry_of(patch(handlers=(Handler(STEP, lambda original, self: "patched"),)))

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
    static = Handler(Seam("toy:Engine.static"), lambda original: original().upper())
    inherited = Handler(Seam("toy:Child.step"), lambda original, self: original(self) + "!")
    registry = registry_of(patch(handlers=(static, inherited)))
    toy.Engine.step = lambda self: "changed later"
    assert (toy.Engine().static(), toy.Child().step()) == ("STOCK", "changed later!")
    turn_off(registry)
    assert "step" not in vars(toy.Child)
    assert toy.Engine().static() == "stock"


def test_a_failed_install_leaves_nothing(toy):
    def install(edits):
        edits.set(toy, "extra", 1)
        raise KeyError("half-way")

    stock = toy.scale
    (row,) = registry_of(patch(install=install)).status()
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


def test_places_that_bypass_a_neighbours_wrapper_are_patched_too(toy, module):
    module("profiler", "import toy\nfrom toy import scale\ntoy.scale = lambda x: scale(x) * 10")
    registry = registry_of(patch())
    assert (toy.scale(1), toy.with_defaults(1)) == (21, (3, 3))
    turn_off(registry)
    assert (toy.scale(1), toy.with_defaults(1)) == (20, (2, 2))


def test_wraps_a_neighbours_wrapper(toy, module):
    module("profiler", "import toy\ndef wrap(f):\n return lambda *a: f(*a) * 10\ntoy.scale = wrap(toy.scale)")
    assert states(registry_of(patch())) == [State.APPLIED]
    assert toy.scale(1) == 21


def test_patched_functions_pickle(toy):
    registry_of(patch())
    assert pickle.loads(pickle.dumps(toy.scale)) is toy.scale


def test_the_order_is_declared_and_owes_nothing_to_history(toy):
    registry = registry_of(patch(), times_ten())
    wrapper = toy.scale
    for patch_id in ("plus-one", "times-ten"):
        without(registry, patch_id)
        without(registry)
        assert (toy.scale(1), toy.scale) == (30, wrapper)


def test_what_patches_share_stays_until_the_last_goes(toy):
    shared = Shared("loud", (Handler(STEP, lambda original, self: original(self).upper()),))
    registry = registry_of(patch(shares=(shared,)), times_ten(shares=(shared,)))
    without(registry, "plus-one")
    assert toy.Engine().step() == "STOCK"
    without(registry, "plus-one", "times-ten")
    assert toy.Engine().step() == "stock"


def test_a_handler_is_left_out_where_the_release_lacks_or_does_not_need_it(toy):
    absent, unneeded = Handler(Seam("toy:new", optional=True), print), Handler(STEP, print, needed=lambda: False)
    assert states(registry_of(patch(handlers=(absent, unneeded)))) == [State.APPLIED]
    assert toy.Engine().step() == "stock"
    assert states(registry_of(patch(handlers=(Handler(Seam("toy:new"), print),)))) == [State.UNRECOGNISED]


def test_each_object_is_asked_once_whether_a_handler_concerns_it(toy):
    asked = []

    def is_child(engine):
        asked.append(engine)
        return isinstance(engine, toy.Child)

    registry = registry_of(patch(handlers=(Handler(STEP, lambda original, self: "patched", concerns=is_child),)))
    engines = [toy.Engine(), toy.Child()]
    assert [engine.step() for engine in engines * 2] == ["stock", "patched"] * 2
    assert asked == engines
    turn_off(registry)
    assert engines[1].step() == "stock"


def test_a_field_lasts_until_its_patch_goes_off_or_its_object_is_destroyed(toy):
    closed = []
    field = Field("plus-one", lambda engine: [], closed.append)
    registry, first, second = registry_of(patch(), times_ten()), toy.Engine(), toy.Engine()
    field.of(first).append(1)
    field.of(second).append(2)
    without(registry, "times-ten")
    drop_record(second)
    assert (field.get(first), field.get(second), closed) == ([1], None, [[2]])
    turn_off(registry)
    assert (field.get(first), closed) == (None, [[2], [1]])


def test_a_pickle_of_an_object_holds_nothing_of_ours(toy):
    field, engine = Field("plus-one", lambda engine: lambda: "no pickle can hold this"), toy.Engine()
    field.of(engine)
    assert b"ds_gradfix" not in pickle.dumps(engine)
    assert field.of(pickle.loads(pickle.dumps(engine))) is not field.of(engine)


def test_an_event_calls_the_applied_patches_that_it_concerns_in_its_order(toy):
    @event(STEP, order=("second", "first", "picky", "unneeded"))
    def stepping(engine, /):
        """Before a step."""

    def listening(name, **options):
        return patch(name, handlers=(), listeners=(stepping.calls(lambda engine: name, **options),))

    def heard(engine):
        return [listen(engine) for listen in stepping.of(engine)]

    picky = listening("picky", concerns=lambda engine: isinstance(engine, toy.Child))
    registry = registry_of(listening("first"), listening("second"), picky, listening("unneeded", needed=lambda: False))
    engine, child = toy.Engine(), toy.Child()
    assert (heard(engine), heard(child)) == (["second", "first"], ["second", "first", "picky"])
    without(registry, "second")
    assert heard(engine) == ["first"]
    turn_off(registry)
    assert heard(engine) == heard(child) == []
