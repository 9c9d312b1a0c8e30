"""The regression suite: every shipped fixture, on real ranks, stock and patched."""

import pytest
import torch
from support import assert_proves, assert_right

from ds_gradfix.fixes import FRAMEWORKS
from ds_gradfix.verify.fixture import fixtures_of, is_installed
from ds_gradfix.verify.gpus import why_not_eager
from ds_gradfix.verify.trial import preload

SHIPPED = [pytest.param(f, fixture, id=f"{f.name}-{fixture.name}") for f in FRAMEWORKS for fixture in fixtures_of(f)]


@pytest.mark.parametrize(("framework", "fixture"), SHIPPED)
def test_fixture(framework, fixture, device):
    if not is_installed(framework.module):
        pytest.skip(f"{framework.name} is not installed")
    if obstacle := fixture.obstacle(framework, device, torch.cuda.device_count()):
        pytest.skip(obstacle)
    if device == "cpu":
        preload(framework)
    assert_proves(framework, fixture, device)
    if device == "cuda" and fixture.ranks > 1 and not why_not_eager():
        assert_right(framework, fixture, device=device, transport="eager")


@pytest.mark.parametrize(("framework", "fixture"), SHIPPED)
def test_no_field_holds_anothers_value(framework, fixture):
    assert fixture.ranks in range(1, 9)
    assert 0 <= fixture.tolerance <= 0.1
    for releases in (fixture.fails_on, fixture.hidden_on, fixture.runs_on, fixture.runs_on_cpu):
        assert not releases or releases.startswith(("<", ">", "=="))
    assert bool(fixture.proves) or not (fixture.fails_on or fixture.hidden_on)
