"""A shipped fixture on the emulated device, and what a patch for a race must show there."""

import functools

from ds_gradfix.activation import REGISTRY
from ds_gradfix.registry import State
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin
from emulated.watch import watched


@functools.lru_cache(maxsize=None)
def run_of(framework, fixture, plugin):
    return watched(framework, lambda device: compare(fixture.run(device)), fixture.ranks, plugin)


def is_right(fixture, run):
    return bool(run.results) and max(run.results).error <= fixture.tolerance


def shows_its_race(framework, fixture):
    return may_hold(fixture.races_on, installed_version(framework))


def problem_with_race(framework, fixture):
    """Patched, the job is right and has no race. Where one is declared, it is there on stock and without the patch."""
    patched = run_of(framework, fixture, PATCHED)
    if not is_right(fixture, patched):
        return f"{fixture.name} fails with the patches: {patched.failure or max(patched.results)}"
    if patched.races:
        return f"{fixture.name} has a race with the patches: {min(patched.races)}"
    if not shows_its_race(framework, fixture):
        return ""
    status = REGISTRY.status_if_enabled(fixture.proves)
    if status.state is not State.APPLIED:
        return f"in range, but {status.state}: {status.reason}"
    for plugin, how in ((STOCK, "on stock"), (Plugin(disable=(fixture.proves,)), "without the patch")):
        run = run_of(framework, fixture, plugin)
        if not run.races:
            return f"the range is too wide: {fixture.name} has no race {how}. {run.failure}"
    return "" if run.results == patched.results else f"{fixture.proves} changes the bits of {fixture.name}"
