"""ZeRO-1 under the pipeline engine, where a replica of a stage can go a whole step without a backward pass."""

import pytest
from support import assert_right, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import zero
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.deepspeed.pipeline_models import Layer, numbered

# Each step has one micro-batch for each replica. The gradient of these reaches the first stage: on one replica, then
# on both, then on the other, then on neither.
REACHING = {1, 2, 3, 4}


def layers():
    def cut(hidden, number):
        return hidden if int(number) in REACHING else hidden.detach()

    return [Layer(lambda hidden, number: (hidden, number)), Layer(cut), Layer(), Layer()]


@pytest.mark.parametrize("offload", [False, True], ids=["on_device", "offload"])
def test_replicas_that_run_no_backward_pass(offload):
    require(DEEPSPEED)
    config = {**zero(1, offload), "zero_force_ds_cpu_optimizer": False}
    pipeline = Pipeline(layers, numbered, replicas=2, accumulation=1, steps=4, config=config)
    assert_right(DEEPSPEED, pipeline.fixture("no_backward_pass"))
