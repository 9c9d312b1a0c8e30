"""What the registry's declarations must satisfy. Where a framework is installed, that includes its signatures."""

import collections
import importlib
import inspect
import pkgutil

import pytest
from support import require

from ds_gradfix import fixes
from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import Conflict, Seam
from ds_gradfix.registry.chains import declared_handlers
from ds_gradfix.registry.events import by_event
from ds_gradfix.registry.lazy import loaded
from ds_gradfix.registry.releases import installed_version, may_hold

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
    listeners = by_event({patch.id: patch.listeners for patch in PATCHES})
    ordered = {event: tuple(name for name, _ in entries) for event, entries in listeners.items() if event.order}
    assert ordered and ordered == {event: event.order for event in ordered}


def shortest_and_longest_call(function):
    """By position. Of a function that takes any arguments, nothing is known."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return []
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [[None] * sum(each.default is each.empty for each in positional), [None] * len(positional)]


def calls_of(seam):
    try:
        return shortest_and_longest_call(seam.own_code()[-1])
    except Conflict:  # it is written in C++
        return []


@pytest.mark.parametrize(("framework", "patch"), REGISTRY.all_patches(), ids=[patch.id for patch in PATCHES])
def test_handlers_and_listeners_exist_and_take_what_they_are_given(framework, patch):
    """mypy sees neither a function that is named lazily, nor upstream's signatures."""
    require(framework)
    for listener in patch.listeners:
        inspect.signature(loaded(listener.function)).bind(*shortest_and_longest_call(listener.event.signature)[1])
    for handler in (handler for part in patch.parts for handler in part.handlers):
        signature = inspect.signature(loaded(handler.function))
        is_for_this_release = may_hold(patch.affected, installed_version(framework)) and handler.seam.exists()
        if handler.per_object:
            signature.bind("original", "holder")
        elif is_for_this_release and (handler.needed is None or handler.needed()):
            for arguments in calls_of(handler.seam):
                signature.bind("original", *arguments)
