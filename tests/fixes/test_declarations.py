"""What the registry's declarations must satisfy. Where a framework is installed, that includes its signatures."""

import collections
import importlib
import pkgutil
import runpy

import pytest
from support import CHECKOUT, require

from ds_gradfix import fixes
from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import Seam
from ds_gradfix.registry.chains import declared_handlers, in_order

PATCHES = [patch for _, patch in REGISTRY.all_patches()]
HANDLERS = declared_handlers(PATCHES)


@pytest.mark.parametrize("seam", [seam for seam, ids in HANDLERS.items() if len(ids) > 1 or seam.order], ids=repr)
def test_all_who_share_a_seam_stand_in_its_order(seam):
    assert tuple(HANDLERS[seam]) == seam.order


def test_each_upstream_function_has_one_seam_in_a_seams_module():
    names = [module.name for module in pkgutil.walk_packages(fixes.__path__, f"{fixes.__name__}.")]
    modules = [importlib.import_module(name) for name in names if name.endswith(".seams")]
    values = [value for module in modules for value in vars(module).values()]
    values += [each for value in values if isinstance(value, tuple) for each in value]
    declared = {value for value in values if isinstance(value, Seam)}
    assert declared == set(HANDLERS)
    assert collections.Counter(seam.path for seam in declared).most_common(1)[0][1] == 1


def test_an_id_means_one_thing():
    parts = {id(part): part.id for patch in PATCHES for part in patch.parts}
    assert len(set(parts.values())) == len(parts)


def test_each_patch_looks_at_the_code_that_it_changes():
    assert [patch.id for patch in PATCHES if patch.probe is None] == []


def test_all_who_listen_to_an_ordered_event_stand_in_its_order():
    listeners = in_order({patch.id: patch.listeners for patch in PATCHES})
    ordered = {event: tuple(name for name, _ in entries) for event, entries in listeners.items() if event.order}
    assert ordered and ordered == {event: event.order for event in ordered}


@pytest.mark.parametrize(("framework", "patch"), REGISTRY.all_patches(), ids=[patch.id for patch in PATCHES])
def test_handlers_and_listeners_exist_and_take_what_they_are_given(framework, patch):
    """The release matrix does the same for the patches of other releases."""
    require(framework)
    assert list(runpy.run_path(str(CHECKOUT / "ci" / "signatures.py"))["mismatches"](framework, patch)) == []
