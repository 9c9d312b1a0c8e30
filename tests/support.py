"""Assertions that the regression tests share."""

import re
import time
import types
from pathlib import Path

import pytest

from ds_gradfix import State, activation
from ds_gradfix.registry.releases import may_hold
from ds_gradfix.verify.fixture import is_installed
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin, preload, run_fixture

CHECKOUT = Path(__file__).resolve().parent.parent
needs_deepspeed = pytest.mark.skipif(not is_installed("deepspeed"), reason="deepspeed is not installed")


def require(framework):
    if not is_installed(framework.module):
        pytest.skip(f"{framework.name} is not installed")
    preload(framework)


def _is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


def assert_ends(pid):
    deadline = time.monotonic() + 20
    while _is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not _is_running(pid)


def forked(function, package):
    """The function as if a fork of the package had defined it. Probes ignore what other packages put around theirs."""
    namespace = {**function.__globals__, "__name__": f"{package}.fork"}
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    vars(copy).update(vars(function))
    return copy


def state_of(patch_id):
    return activation.REGISTRY.status_if_enabled(patch_id)


def verdict_of(framework, fixture, plugin, device, **options):
    """The tests' own process may have started CUDA, and then cannot fork ranks that use it."""
    return run_fixture(framework, fixture, plugin, device, fresh=device == "cuda", **options)


def assert_right(framework, fixture, plugin=PATCHED, device="cpu", **options):
    if obstacle := fixture.obstacle(framework, device, gpus=fixture.ranks):
        pytest.skip(obstacle)
    verdict = verdict_of(framework, fixture, plugin, device, **options)
    if verdict.result == "unsupported":
        pytest.skip(verdict.detail)
    assert verdict.right, f"{verdict}\n{verdict.output}"
    return verdict


def assert_proves(framework, fixture, device="cpu"):
    """Patched is right. Stock fails where the fault is declared, and where stock is right no bit changes."""
    patched = assert_right(framework, fixture, device=device)
    stock = verdict_of(framework, fixture, STOCK, device)
    row = state_of(fixture.proves) if fixture.proves else None
    assert row is None or row.state in (State.APPLIED, State.NOT_NEEDED, State.PENDING), row
    if row and row.state is not State.NOT_NEEDED and may_hold(fixture.fails_on, row.version):
        assert not stock.right or fixture.is_hidden_on(row.version), "stock passes: the fixture does not show the fault"
        without = verdict_of(framework, fixture, Plugin(disable=(fixture.proves,)), device)
        assert not without.right, f"it passes without {fixture.proves}"
    elif stock.result == "ok":
        assert patched.digests == stock.digests, "stock is right, and the patched result differs from it"


def assert_in_the_manual(page, text):
    """Apart from its spacing, and its numbers, which differ from run to run."""
    printed, manual = (
        " ".join(re.sub(r"\d[\d.e+-]*", "N", each).split()) for each in (text, (CHECKOUT / page).read_text())
    )
    assert printed and printed in manual, f"{page} does not show:\n{text}"
