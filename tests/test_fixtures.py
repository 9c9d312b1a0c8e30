"""The regression suite: every shipped fixture, on real ranks, stock and patched."""

import pytest
import torch
from support import assert_proves, require

from ds_gradfix.fixes import FRAMEWORKS
from ds_gradfix.verify.fixture import fixtures_of, is_installed


def shipped():
    for framework in FRAMEWORKS:
        try:
            fixtures = fixtures_of(framework)
        except ModuleNotFoundError:
            continue
        yield from (pytest.param(framework, fixture, id=f"{framework.name}-{fixture.name}") for fixture in fixtures)


@pytest.mark.parametrize(("framework", "fixture"), list(shipped()))
def test_fixture(framework, fixture, device):
    if device == "cpu":
        require(framework)
    elif not is_installed(framework.module):
        pytest.skip(f"{framework.name} is not installed")
    if obstacle := fixture.obstacle(framework, device, torch.cuda.device_count()):
        pytest.skip(obstacle)
    assert_proves(framework, fixture, device)
