"""A source build can hold an upstream fix and still carry the number of an affected release."""

import pytest
from support import require, state_of

import ds_gradfix
from ds_gradfix.activation import REGISTRY
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.trial import STOCK, on_ranks

pytestmark = pytest.mark.slow
AFFECTED = "0.18.2+0123abc"
OTHERS = [f"{release}+0123abc" for release in ("0.15.0", "0.17.2", "0.18.9", "0.19.5")]
FIXED_UPSTREAM = [patch for patch in REGISTRY.patches(DEEPSPEED) if patch.id.startswith("zero-") and patch.fixed_in]


@pytest.mark.parametrize("patch", FIXED_UPSTREAM, ids=lambda patch: patch.id)
def test_the_code_decides_and_not_the_number(patch):
    is_in_range = may_hold(patch.affected, AFFECTED)
    number = AFFECTED if is_in_range else next(each for each in OTHERS if may_hold(patch.affected, each))

    def state_under_an_affected_number(device):
        import deepspeed

        deepspeed.__version__ = number
        ds_gradfix.apply()
        return state_of(patch.id)

    require(DEEPSPEED)
    (row,) = on_ranks(DEEPSPEED, state_under_an_affected_number, 1, STOCK)
    faulty = may_hold(patch.affected, installed_version(DEEPSPEED))
    assert row.version == number
    assert row.state is (ds_gradfix.State.APPLIED if faulty else ds_gradfix.State.NOT_NEEDED), row
