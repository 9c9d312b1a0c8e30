"""An assertion that the ZeRO-3 tests share."""

from zero_support import assert_matches, fixture_for

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.trial import Plugin, run_fixture


def assert_keeps_its_bits(patch_id, config, ranks, **options):
    """Against the other patches, and not stock, whose gathers race on several gloo ranks before 0.19.8."""
    without = run_fixture(DEEPSPEED, fixture_for(config, ranks, **options), Plugin(disable=(patch_id,)))
    assert assert_matches(config, ranks, **options).digests == without.digests
