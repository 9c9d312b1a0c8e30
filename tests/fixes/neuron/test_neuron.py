"""neuronx-distributed's pipeline: the real package if it is installed, and otherwise the STAND-IN in stand_ins/.

Each test's id says which. The stand-in is imported by the ranks alone, so no other test meets it.
"""

import copy
import importlib
import inspect

import pytest
import torch
import torch.distributed as dist
from support import CHECKOUT, assert_proves, assert_right, forked, state_of
from torch.utils.checkpoint import checkpoint

import ds_gradfix
from ds_gradfix.fixes import NEURON
from ds_gradfix.verify import trial
from ds_gradfix.verify.fixture import is_installed
from ds_gradfix.verify.fixtures.neuron.pipelines import (
    FIXTURES,
    MICRO_BATCHES,
    Chain,
    after_a_mask,
    batch,
    gradients,
    hidden,
    loss,
    loss_without_side_input,
    masked_loss,
    pipeline_of,
    with_side_output,
)
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin, run_fixture

REAL = is_installed(NEURON.module)


@pytest.fixture(autouse=True, params=["real" if REAL else "stand-in"])
def _package(monkeypatch):
    if REAL:
        trial.preload(NEURON)
    else:
        monkeypatch.syspath_prepend(str(CHECKOUT / "tests" / "stand_ins"))
        monkeypatch.setattr(trial, "preload", lambda framework: importlib.import_module("torch._dynamo"))


def require_option(name):
    if not REAL:
        pytest.skip(f"the stand-in has no {name}")
    from neuronx_distributed.pipeline import NxDPPModel

    if name not in inspect.signature(NxDPPModel.__init__).parameters:
        pytest.skip(f"this release has no {name}")


def case(run, ranks=2, refusal=""):
    return FIXTURES[0]._replace(name="case", proves="", run=lambda _: run(), ranks=ranks, refusal=refusal)


def check(run, ranks=2, plugin=PATCHED):
    assert_right(NEURON, case(run, ranks), plugin)


def refused(text, run, ranks=2, plugin=PATCHED):
    assert assert_right(NEURON, case(run, ranks, text), plugin).result == "refused"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.name)
def test_shipped_fixtures(fixture):
    assert_proves(NEURON, fixture)


def test_a_healthy_job_is_bit_identical():
    patched = assert_right(NEURON, FIXTURES[0])
    # On 0.6.0 no job is healthy unless the receive is patched.
    without = run_fixture(
        NEURON, FIXTURES[0], Plugin(disable=("neuron-single-output", "neuron-unused-input", "neuron-frozen-stage"))
    )
    assert patched.digests == without.digests


def hidden_without_side_input(linear, pair):
    return hidden(linear, pair[1])


CHAINS = {
    "two_frozen_stages": lambda: Chain(hidden, hidden, hidden, loss, frozen=[0, 1]),
    "frozen_in_the_middle": lambda: Chain(hidden, hidden, hidden, loss, frozen=[1, 2]),
    "only_the_last_trains": lambda: Chain(hidden, hidden, hidden, loss, frozen=[0, 1, 2]),
    "ignored_by_a_middle_stage": lambda: Chain(hidden, with_side_output, hidden_without_side_input, loss, frozen=[0]),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_four_stages(chain):
    check(lambda: gradients(chain()), ranks=4)


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_interleaved(chain):
    require_option("virtual_pipeline_size")
    check(lambda: gradients(chain(), lambda model: pipeline_of(model, virtual_pipeline_size=2)))


def test_deallocated_outputs():
    require_option("deallocate_pipeline_outputs")
    chain = CHAINS["ignored_by_a_middle_stage"]
    check(lambda: gradients(chain(), lambda model: pipeline_of(model, deallocate_pipeline_outputs=True)), ranks=4)


def test_partitioned_by_hand():
    require_option("manual_pp_partition")

    def run():
        from neuronx_distributed.pipeline import NxDPPModel

        model = Chain(lambda linear, x: [hidden(linear, x[0])], lambda linear, x: [linear(x[0])[None]], frozen=[0])
        plain = copy.deepcopy(model)
        options = {"manual_pp_partition": True, "manual_pp_loss_fn": lambda output, labels: output.square().mean()}
        pipeline = NxDPPModel(list(model.layers), num_microbatches=MICRO_BATCHES, use_zero1_optimizer=True, **options)
        for _ in range(2):
            pipeline.run_train(inputs=batch(), labels=batch())
            plain([batch()])[0].square().mean().backward()
        weights = [each.layers[dist.get_rank()].linear.weight for each in (model, plain)]
        return [("weight", *(weight.grad for weight in weights))]

    check(run)


def test_a_tensor_that_needs_no_gradient_gets_none():
    def checked_loss(linear, pair):
        assert not pair[0].requires_grad
        return masked_loss(linear, pair)

    check(lambda: gradients(Chain(after_a_mask, checked_loss)))


def test_a_model_built_before_the_plugin_was_on():
    def build(model):
        pipeline = pipeline_of(model)
        ds_gradfix.apply()
        return pipeline

    check(lambda: gradients(Chain(with_side_output, loss_without_side_input), build), plugin=STOCK)


def test_a_receive_that_restores_the_flag_is_left_alone():
    def run(device):
        from neuronx_distributed.pipeline import comm

        def recv_from(tensor_meta, stock=comm.recv_from):
            return comm.xm.all_reduce(stock(tensor_meta)).requires_grad_(tensor_meta.requires_grad)

        comm.recv_from = forked(recv_from, "neuronx_distributed")
        ds_gradfix.apply()
        return state_of("neuron-recv-requires-grad").state

    assert trial.on_ranks(NEURON, run, 2, STOCK) == [ds_gradfix.State.NOT_NEEDED] * 2


@pytest.mark.parametrize(
    ("spoil", "text"), [(torch.Tensor.detach, "lost requires_grad"), (torch.Tensor.clone, "is not a leaf")]
)
def test_a_spoiled_receive_is_never_zero_filled(spoil, text):
    def build(model):
        pipeline = pipeline_of(model)
        receive = pipeline.recv_op
        pipeline.recv_op = lambda *args, **kwargs: spoil(receive(*args, **kwargs).requires_grad_())
        return pipeline

    plugin = Plugin(disable=("neuron-recv-requires-grad",))
    refused(text, lambda: gradients(Chain(hidden, loss), build), plugin=plugin)


def test_a_cut_inside_the_last_stage_is_never_zero_filled():
    chain = Chain(with_side_output, lambda linear, pair: loss(linear, pair[1].detach()))
    refused("stage 1 has no gradient to send back", lambda: gradients(chain))


def test_a_checkpoint_that_cuts_the_first_stage_is_not_taken_for_a_frozen_one():
    chain = Chain(lambda linear, x: checkpoint(linear, x, use_reentrant=True), loss)
    refused("no output of stage 0 requires a gradient, though", lambda: gradients(chain))


def test_a_cut_inside_a_frozen_middle_stage():
    chain = Chain(hidden, lambda linear, x: linear(x.detach()), hidden, loss, frozen=[1])
    refused("no output of stage 1 requires a gradient, though an input does", lambda: gradients(chain), ranks=4)


def flipped_after_a_step(trainable, trace_again):
    def build(model):
        model.layers[0].requires_grad_(not trainable)
        pipeline = pipeline_of(model)
        pipeline.run_train(x=batch())
        pipeline.run_eval(x=batch())
        model.zero_grad()
        model.layers[0].requires_grad_(trainable)
        pipeline.shape_traced = not trace_again
        return pipeline

    return lambda: gradients(Chain(hidden, loss, frozen=[] if trainable else [0]), build)


@pytest.mark.parametrize("trainable", [True, False], ids=["thawed", "frozen"])
def test_a_stage_that_changes_after_tracing_is_refused_until_traced_again(trainable):
    refused(f"output 0 of stage 0 has requires_grad={trainable}", flipped_after_a_step(trainable, trace_again=False))
    check(flipped_after_a_step(trainable, trace_again=True))


@pytest.mark.skipif(not REAL, reason="the stand-in has no tied weights")
def test_a_tied_weight_must_be_frozen_before_partitioning():
    def tied(frozen):
        chain = Chain(hidden, loss, frozen=frozen)
        chain.layers[1].linear.weight = chain.layers[0].linear.weight
        return chain

    def freeze_first_stage(model):
        pipeline = pipeline_of(model)
        if dist.get_rank() == 0:
            model.requires_grad_(False)
        return pipeline

    check(lambda: gradients(tied(frozen=[0])))
    refused("is tied to another stage", lambda: gradients(tied(frozen=[]), freeze_first_stage))
