"""Patches beside one another and beside strangers. Every case is generated from the registry and the fixtures."""

import functools
import inspect
import logging
import os
import random

import pytest
from support import assert_right, require, state_of

import ds_gradfix
from ds_gradfix import State
from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry.chains import declared_handlers
from ds_gradfix.registry.releases import may_hold
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import fixtures_of
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin, on_ranks, run_fixture

pytestmark = pytest.mark.slow
JOBS = [(f, fixture) for f in REGISTRY.frameworks for fixture in fixtures_of(f) if not fixture.refusal]
FIRST_JOBS = {fixture.proves: (f, fixture) for f, fixture in reversed(JOBS) if fixture.proves}
MEND_A_RACE = {"zero-stage3-gather-wait"}  # where they take part, stock is right only by luck
# Every job with every variation takes a quarter of an hour, so by default each job gets a fixed sample of them.
IS_EXHAUSTIVE = bool(os.environ.get("DS_GRADFIX_TEST_COMBINATIONS"))
WRAPPED_BENEATH = JOBS[:: 1 if IS_EXHAUSTIVE else 6]
MOST_IDLE_PATCHES = None if IS_EXHAUSTIVE else 1


def cases(jobs):
    return pytest.mark.parametrize(("framework", "fixture"), jobs, ids=[f"{f.name}-{each.name}" for f, each in jobs])


def applied(framework):
    return {row.id for row in REGISTRY.status([framework]) if row.state is State.APPLIED}


@functools.lru_cache(maxsize=None)
def digests(framework, fixture):
    require(framework)
    return assert_right(framework, fixture).digests


def shows_its_fault(fixture):
    row = fixture.proves and state_of(fixture.proves)
    return bool(row) and row.state is State.APPLIED and may_hold(fixture.fails_on, row.version)


def seams_of(patch):
    return [*(each.seam for each in patch.handlers), *(seam for each in patch.listeners for seam in each.event.seams)]


def wrap_every_seam(framework, reached):
    """As a stranger would: without `functools.wraps`, and with words that could be taken for a fix."""

    def passing_on(seam, function):
        def wrapper(*args, **kwargs):
            reached.setdefault(seam.path, ["loss_scale", "requires_grad", "is_last_stage", "_backward_prologue"])
            return function(*args, **kwargs)

        return wrapper

    for seam in declared_handlers(REGISTRY.patches(framework)):
        if seam.exists() and inspect.isfunction(function := getattr(seam.owner(), seam.name)):
            setattr(seam.owner(), seam.name, passing_on(seam, function))


@functools.lru_cache(maxsize=None)
def among_strangers(framework, fixture):
    """A run with wrappers above ours, and maybe beneath: its digests, the seams reached, who acted, and the log."""

    def work(device):
        reached, lines, handler = {}, [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("ds_gradfix").addHandler(handler)
        if is_beneath:
            wrap_every_seam(framework, reached)
        ds_gradfix.apply(strict=True)
        assert applied(framework) == wanted
        wrap_every_seam(framework, reached)
        before = ds_gradfix.report()
        digest = compare(fixture.run(device)).digest
        return digest, set(reached), {name for name, _ in ds_gradfix.report().items() - before.items()}, set(lines)

    digests(framework, fixture)
    wanted, is_beneath = applied(framework), (framework, fixture) in WRAPPED_BENEATH
    found, *sets = zip(*on_ranks(framework, work, fixture.ranks, STOCK if is_beneath else PATCHED))
    return (found, *(set().union(*each) for each in sets))


@cases(JOBS)
def test_a_strangers_wrapper_on_every_seam_changes_nothing(framework, fixture):
    assert among_strangers(framework, fixture)[0] == digests(framework, fixture)


@cases(JOBS)
def test_the_report_and_the_log_say_what_happened(framework, fixture):
    _, _, acted, lines = among_strangers(framework, fixture)
    changes = [line for line in lines if "changes results" in line]
    if shows_its_fault(fixture):
        assert fixture.proves in acted
    elif changes:
        assert run_fixture(framework, fixture, STOCK).digests != digests(framework, fixture), changes


@cases(list(FIRST_JOBS.values())[:: 1 if IS_EXHAUSTIVE else 3])
def test_off_and_then_on_gives_the_same_bits(framework, fixture):
    def work(device):
        ds_gradfix.apply(disable=[fixture.proves])
        ds_gradfix.apply()
        return compare(fixture.run(device)).digest

    wanted = digests(framework, fixture)
    if fixture.proves not in applied(framework):
        pytest.skip("this release does not need the patch")
    assert tuple(on_ranks(framework, work, fixture.ranks)) == wanted


@cases(JOBS)
def test_one_patch_off_never_breaks_a_job_that_stock_gets_right(framework, fixture):
    _, reached, acted, _ = among_strangers(framework, fixture)
    is_hidden = fixture.proves and fixture.is_hidden_on(state_of(fixture.proves).version)
    if (shows_its_fault(fixture) and not is_hidden) or not run_fixture(framework, fixture, STOCK).right:
        return
    candidates = applied(framework) - MEND_A_RACE
    taking_part = {
        patch.id
        for patch in REGISTRY.patches(framework)
        if patch.id in candidates and (patch.install or any(seam.path in reached for seam in seams_of(patch)))
    }
    idle = sorted(taking_part - acted)
    random.Random(fixture.name).shuffle(idle)
    for patch_id in [*sorted(taking_part & acted), *idle[:MOST_IDLE_PATCHES]]:
        verdict = run_fixture(framework, fixture, Plugin(disable=(patch_id,)))
        assert verdict.right, f"without {patch_id}: {verdict}"


@cases([(framework, fixture) for framework, fixture in JOBS if fixture.name == "fp16_fused_growing_scale"])
def test_a_neighbour_on_the_seam_turned_off_and_on_gives_the_same_bits(framework, fixture):
    """Both patches handle the fused step, and in the wrong order they halve the gradients when the scale grows."""

    def work(device):
        ds_gradfix.apply(disable=["engine-fp16-fused-step"])
        ds_gradfix.apply()
        return compare(fixture.run(device)).digest

    wanted = digests(framework, fixture)
    assert tuple(on_ranks(framework, work, fixture.ranks)) == wanted
