"""The default check on the patches' own fixtures, with every patch on and with one silent patch off."""

import contextlib
import re

import pytest
from check_support import verdicts_on
from support import CHECKOUT, require, state_of

from ds_gradfix import State
from ds_gradfix.activation import REGISTRY
from ds_gradfix.fixes import DEEPSPEED, LIGHTNING, MEGATRON
from ds_gradfix.registry.releases import may_hold
from ds_gradfix.verify.fixture import fixtures_of
from ds_gradfix.verify.ranks import RanksFailed
from ds_gradfix.verify.trial import PATCHED, Plugin

pytestmark = pytest.mark.slow
SECTION = (CHECKOUT / "docs" / "check-limits.md").read_text().partition("## Known faults that it misses")[2]
EXCEPTIONS = set(re.findall(r"\[([\w-]+)\]\(\.\./patches/", SECTION.partition("\n## ")[0]))
SILENT = {patch.id: framework for framework, patch in REGISTRY.all_patches() if patch.silent and patch.mends}
FOLLOWED = [name for name, framework in SILENT.items() if framework in (DEEPSPEED, MEGATRON, LIGHTNING)]


def test_the_exceptions_are_silent_patches():
    assert EXCEPTIONS and SILENT.keys() >= EXCEPTIONS


@pytest.mark.parametrize("patch", [name for name in FOLLOWED if name not in EXCEPTIONS])
def test_a_fixture_is_flagged_without_its_patch(patch):
    require(framework := SILENT[patch])
    row = state_of(patch)
    fixtures = [each for each in fixtures_of(framework) if each.proves == patch and not each.obstacle(framework)]
    fixtures = [each for each in fixtures if may_hold(each.fails_on, row.version)]
    if row.state is not State.APPLIED or not fixtures:
        pytest.skip("this release does not show the fault")
    logs = []
    for fixture in fixtures:
        with contextlib.suppress(RanksFailed):
            logs.append("\n".join(verdicts_on(framework, fixture, Plugin(disable=(patch,)))))
            if "MISMATCH" in logs[-1]:
                return
    assert not logs
    pytest.skip("on this release the fault is not silent")


RIGHT = [
    (f, each) for f in (DEEPSPEED, MEGATRON) for each in fixtures_of(f) if not each.refusal and not each.tries_the_check
]


@pytest.mark.parametrize(("framework", "fixture"), RIGHT, ids=[f"{f.name}-{each.name}" for f, each in RIGHT])
def test_no_fixture_is_doubted_with_the_patches_on(framework, fixture):
    require(framework)
    if obstacle := fixture.obstacle(framework):
        pytest.skip(obstacle)
    assert [
        line for line in verdicts_on(framework, fixture, PATCHED) if "MISMATCH" in line or "itself failed" in line
    ] == []
