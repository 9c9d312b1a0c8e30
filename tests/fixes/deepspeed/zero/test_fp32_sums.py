"""ZeRO-1 with fp16 gradients that are summed in fp32, under the options that change how they are reduced."""

import functools

import pytest
from support import assert_proves, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import HALF_TOLERANCE, train, zero
from ds_gradfix.verify.fixtures.deepspeed.pipeline_models import FP16_FP32_SUMS


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    "options", [{"offload": True}, {"overlap_comm": True}, {"reduce_bucket_size": 8}, {"contiguous_gradients": False}]
)
def test_options(options, ranks):
    require(DEEPSPEED)
    run = functools.partial(train, config={**FP16_FP32_SUMS, **zero(1, **options)})
    assert_proves(DEEPSPEED, Fixture("sums", "", run, ranks, HALF_TOLERANCE))
