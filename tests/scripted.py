"""Run a script on an engine and on plain PyTorch, in a test."""

from support import assert_proves, assert_right, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.both_ways import scripted


def assert_matches(script, config, ranks=2, **fields):
    require(DEEPSPEED)
    assert_right(DEEPSPEED, scripted("test", "", script, config, ranks=ranks, **fields))


def assert_keeps_its_bits(script, config, ranks=2, **fields):
    require(DEEPSPEED)
    assert_proves(DEEPSPEED, scripted("test", "", script, config, ranks=ranks, **fields))
