"""Which patches go on: by the release and its code, by the selection, and by what they require."""

import sys

import pytest
from toy_framework import SCALE, SOURCE, TOY, patch, registry_of, states, times_ten

from ds_gradfix import PatchError, State
from ds_gradfix.registry import NotNeeded
from ds_gradfix.registry.releases import installed_version, may_hold

WRAPPERS = {
    "closure": "def wrap(f):\n return lambda x, *rest: f(x) if 'MENDED' else 0\ntoy.scale = wrap(toy.scale)",
    "global": "saved = toy.scale\ntoy.scale = lambda *a: saved(*a) if 'MENDED' else 0",
    "default": "toy.scale = lambda x, saved=toy.scale: saved(x) if 'MENDED' else 0",
    "attribute": "toy.saved = toy.scale\ntoy.scale = lambda x: toy.saved(x) if 'MENDED' else 0",
}


def probe():
    if "MENDED" in SCALE.words():
        raise NotNeeded("it is mended")
    SCALE.expect(uses=["FACTOR"], takes=["x"])


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a copy of the toy first on the search path: published with a version in its metadata, or else a checkout."""

    def put(source, published_as=None):
        folder = tmp_path / str(len(sys.path))
        (folder / "toy").mkdir(parents=True)
        (folder / "toy" / "__init__.py").write_text(source)
        if published_as:
            metadata = folder / f"toy-{published_as}.dist-info"
            metadata.mkdir()
            (metadata / "METADATA").write_text(f"Name: toy\nVersion: {published_as}\n")
            (metadata / "RECORD").write_text("toy/__init__.py,,\n")
        monkeypatch.syspath_prepend(folder)

    yield put
    sys.modules.pop("toy", None)


@pytest.mark.parametrize("style", WRAPPERS)
def test_a_neighbours_wrapper_is_no_evidence(toy, module, style):
    module("logger", f"import toy\n{WRAPPERS[style]}")
    assert (states(registry_of(patch(probe=probe))), toy.scale(1)) == ([State.APPLIED], 3)


def test_the_frameworks_own_code_can_hold_the_fix(module):
    module("toy", "def scale(x): return x * MENDED")
    assert states(registry_of(patch(probe=probe), strict=True)) == [State.NOT_NEEDED]


def test_a_replaced_target_is_a_conflict_that_names_the_other_party(toy, module):
    module("rival.trainer", "import toy\ntoy.scale = lambda x: MENDED")
    (row,) = registry_of(patch(probe=probe)).status()
    assert row.state is State.CONFLICT
    assert "rival.trainer" in row.reason


def test_a_fork_is_unrecognised_and_an_error_when_strict(module):
    module("toy", "def scale(x): return x + x")
    assert states(registry_of(patch())) == [State.UNRECOGNISED]
    with pytest.raises(PatchError, match=r"plus-one is unrecognised.*FACTOR"):
        registry_of(patch(), strict=True)


@pytest.mark.parametrize(
    ("source", "version", "published_as", "state"),
    [
        (SOURCE, "2.0", None, State.APPLIED),
        (SOURCE, "3.0", None, State.APPLIED),
        (SOURCE, "2.0+abc", "2.0+abc", State.APPLIED),
        (SOURCE, "2.0", "1.5", State.APPLIED),
        (SOURCE, "2.0+abc", "2.0", State.NOT_NEEDED),
        (SOURCE, "0.5", None, State.NOT_NEEDED),
        ("def scale(x): return MENDED\n", "2.0", None, State.NOT_NEEDED),
        ("def scale(x): return x\n", "2.0", None, State.UNRECOGNISED),
        ("def scale(x): return x\n", "3.0", None, State.NOT_NEEDED),
    ],
    ids=lambda value: "faulty" if value is SOURCE else None,
)
def test_a_number_clears_a_published_release_but_not_a_checkout(install, source, version, published_as, state):
    install(f"{source}__version__ = {version!r}", published_as)
    __import__("toy")
    assert states(registry_of(patch(affected=">=1,<2", probe=probe))) == [state]


def test_the_metadata_of_another_copy_does_not_count(install):
    install(SOURCE, "3.0")
    install(SOURCE)
    __import__("toy")
    assert installed_version(TOY) is None
    assert states(registry_of(patch(affected="<2"))) == [State.APPLIED]


def test_a_patch_is_off_without_what_it_requires_and_strict_says_so(toy):
    patches, disable = (patch(), times_ten(requires=("plus-one",))), frozenset({"plus-one"})
    assert states(registry_of(*patches, disable=disable)) == [State.DISABLED] * 2
    with pytest.raises(PatchError, match="times-ten is disabled: needs plus-one"):
        registry_of(*patches, disable=disable, strict=True)
    assert states(registry_of(*patches, disable=disable | {"times-ten"}, strict=True)) == [State.DISABLED] * 2


@pytest.mark.parametrize("reason", ["number", "code"])
def test_disabling_a_patch_that_is_not_needed_changes_nothing(toy, reason):
    def mended():
        raise NotNeeded("it is mended")

    unneeded = patch(affected=">=2") if reason == "number" else patch(probe=mended)
    registry = registry_of(unneeded, times_ten(requires=("plus-one",)), disable=frozenset({"plus-one"}), strict=True)
    assert states(registry) == [State.NOT_NEEDED, State.APPLIED]


def test_a_patch_that_mends_nothing_never_trips_strict(module):
    module("toy", "def scale(x): return x + x")
    assert states(registry_of(patch(mends=False), strict=True)) == [State.UNRECOGNISED]


def test_an_optional_patch_needs_enabling(toy):
    assert states(registry_of(patch(default=False))) == [State.DISABLED]
    assert states(registry_of(patch(default=False), enable=frozenset({"plus-one"}))) == [State.APPLIED]


def test_a_patch_replaces_another_only_while_it_is_on(toy):
    both = patch(default=False, replaces=("times-ten",)), times_ten()
    assert states(registry_of(*both, enable=frozenset({"plus-one"}))) == [State.APPLIED, State.NOT_NEEDED]
    registry = registry_of(*both)
    assert states(registry) == [State.DISABLED, State.APPLIED]
    assert registry.status_if_enabled("plus-one").state is State.APPLIED


def test_a_newer_release_is_patched_if_recognised_and_says_so(toy):
    toy.__version__ = "3.0"
    (row,) = registry_of(patch(affected=">=1")).status()
    assert (row.state, "untested" in row.reason) == (State.APPLIED, True)
    assert states(registry_of(patch(affected=">=4"))) == [State.NOT_NEEDED]


@pytest.mark.parametrize(
    ("version", "held"),
    [
        *((version, True) for version in ("1.2", "1.2.0.dev3", "1.2rc1", "1.3+abc", "2.0.post1", "0.0.0", "odd", None)),
        *((version, False) for version in ("1.1.9", "1.4.dev0", "1.4+abc", "2.1")),
    ],
)
def test_release_ranges(version, held):
    assert may_hold(">=1.2,<1.4 || ==2.0", version) is held
