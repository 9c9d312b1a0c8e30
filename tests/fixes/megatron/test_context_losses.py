"""Masked losses under context parallelism, beside the whole sequence on one rank."""

import pytest
from support import assert_proves, assert_right, require

from ds_gradfix.fixes import MEGATRON
from ds_gradfix.verify.fixtures.megatron.parallel import CONTEXT, MULTI_TOKEN, PER_TOKEN, gpt_fixture


@pytest.fixture(autouse=True)
def _megatron():
    require(MEGATRON)


@pytest.mark.parametrize("prompt", [0, 3, 6])  # after six tokens, one rank has none that counts
@pytest.mark.parametrize("loss", [{}, PER_TOKEN], ids=["mean", "per_token"])
def test_multi_token_prediction(loss, prompt):
    model = {**MULTI_TOKEN, "mtp_num_layers": 1}
    assert_right(
        MEGATRON, gpt_fixture("", "", runs_on=">=0.14,<0.19", model=model, run={**CONTEXT, **loss}, prompt=prompt)
    )


def test_an_even_mask_keeps_its_bits():
    assert_proves(MEGATRON, gpt_fixture("", "", runs_on=">=0.13", run=CONTEXT))
