"""Every shipped fixture on the emulated device, stock beside patched."""

import pytest
import torch
from support import state_of

from ds_gradfix import State
from ds_gradfix.fixes import FRAMEWORKS
from ds_gradfix.registry.releases import may_hold
from ds_gradfix.verify.fixture import fixtures_of, is_installed
from ds_gradfix.verify.trial import PATCHED, STOCK
from emulated.fixture_runs import is_right, problem_with_race, run_of
from emulated.ranks import preload
from emulated.watch import harms

SHIPPED = [pytest.param(f, fixture, id=f"{f.name}-{fixture.name}") for f in FRAMEWORKS for fixture in fixtures_of(f)]
# What torch says where the emulator has no kernel.
LACKS = {"'SparseCUDA' backend": "sparse tensors"}
# This patch, which a job has to ask for, must learn on the host what the other ranks need next.
MAY_WAIT_IN = ("stage3/diverging_ranks/",)


def is_declared_faulty(fixture):
    row = fixture.proves and state_of(fixture.proves)
    return bool(row) and row.state is not State.NOT_NEEDED and may_hold(fixture.fails_on, row.version)


@pytest.mark.parametrize(("framework", "fixture"), SHIPPED)
def test_fixture(framework, fixture):
    if not is_installed(framework.module):
        pytest.skip(f"{framework.name} is not installed")
    if fixture.needs_op:
        pytest.skip(f"the emulator cannot run DeepSpeed's compiled {fixture.needs_op}")
    if obstacle := fixture.obstacle(framework, "cuda", torch.cuda.device_count()):
        pytest.skip(obstacle)
    preload(framework)
    stock, patched = run_of(framework, fixture, STOCK), run_of(framework, fixture, PATCHED)
    for message, lack in LACKS.items():
        if message in stock.failure and message in patched.failure:
            pytest.skip(f"the emulator has no {lack}")

    assert harms(stock, patched, is_right(fixture, stock), MAY_WAIT_IN) == [], patched.output
    refused = fixture.refusal and fixture.refusal in patched.failure
    assert refused or is_right(fixture, patched), f"{patched.failure or max(patched.results)}\n{patched.output}"
    if is_right(fixture, stock) and not is_declared_faulty(fixture):
        assert patched.results == stock.results, "stock is right, and the patched result differs from it"
    if fixture.races_on:
        assert problem_with_race(framework, fixture) == ""
