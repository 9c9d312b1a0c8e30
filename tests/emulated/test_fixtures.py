"""Every shipped fixture on the emulated device, stock beside patched."""

import pytest
import torch

from ds_gradfix.fixes import FRAMEWORKS
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import fixtures_of, is_installed
from ds_gradfix.verify.trial import PATCHED, STOCK
from emulated.ranks import preload
from emulated.watch import harms, watched

SHIPPED = [pytest.param(f, fixture, id=f"{f.name}-{fixture.name}") for f in FRAMEWORKS for fixture in fixtures_of(f)]


def is_right(fixture, run):
    return bool(run.results) and max(run.results).error <= fixture.tolerance


@pytest.mark.parametrize(("framework", "fixture"), SHIPPED)
def test_fixture(framework, fixture):
    if not is_installed(framework.module):
        pytest.skip(f"{framework.name} is not installed")
    if obstacle := fixture.obstacle(framework, "cuda", torch.cuda.device_count()):
        pytest.skip(obstacle)
    preload(framework)
    stock, patched = (
        watched(framework, lambda device: compare(fixture.run(device)), fixture.ranks, plugin)
        for plugin in (STOCK, PATCHED)
    )
    if stock.races or stock.waits or patched.waits: print("\nDBG", fixture.name, list(map(str,stock.races)), stock.waits, patched.waits)
    assert harms(stock, patched) == []
    refused = fixture.refusal and fixture.refusal in patched.failure
    assert refused or is_right(fixture, patched), f"{patched.failure or max(patched.results)}\n{patched.output}"
