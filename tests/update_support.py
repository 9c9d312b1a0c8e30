"""What the tests of norms, autocast and experts share."""

from functools import partial

import pytest
from support import assert_right, require

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.trial import STOCK, run_fixture


def each_of(function, configs, **options):
    return [partial(function, config=config, **options) for config in configs]


def _in_one_job(runs, ranks, tolerance, fields):
    """Forking the ranks costs more than these runs do."""

    def run(device):
        return [(f"run {number}: {name}", *pair) for number, each in enumerate(runs) for name, *pair in each(device)]

    require(DEEPSPEED)
    return Fixture("variants", "", run, ranks, tolerance, **fields)


def assert_all_right(runs, ranks=2, tolerance=1e-4, **fields):
    assert_right(DEEPSPEED, _in_one_job(runs, ranks, tolerance, fields))


def assert_all_keep_their_bits(runs, ranks=2, tolerance=1e-4, **fields):
    fixture = _in_one_job(runs, ranks, tolerance, fields)
    patched, stock = assert_right(DEEPSPEED, fixture), run_fixture(DEEPSPEED, fixture, STOCK)
    if not stock.right:
        pytest.skip(f"stock fails on this release: {stock}")
    assert patched.digests == stock.digests


def checked(run):
    """The run, with ds_gradfix.check on each of its engines. It fails unless they all pass."""

    def run_and_check(device):
        import deepspeed

        checks, initialize = [], deepspeed.initialize

        def initialize_and_check(**options):
            result = initialize(**options)
            checks.append(ds_gradfix.check(result[0], steps=1))
            return result

        deepspeed.initialize = initialize_and_check
        try:
            rows = run(device)
        finally:
            deepspeed.initialize = initialize
        assert all(check.verdict == "match" for check in checks), [str(check) for check in checks]
        return rows

    return run_and_check
