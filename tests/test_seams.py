"""What the registry's declarations must satisfy. Needs no framework."""

import collections
import importlib
import pkgutil

import pytest

from ds_gradfix import fixes
from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import Seam
from ds_gradfix.registry.chains import declared_handlers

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
