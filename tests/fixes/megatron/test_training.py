"""A GPTModel under Megatron's own optimizer, against one rank: jobs that stock gets right, and more of each fault."""

import pytest
import torch
from support import assert_proves, assert_right, require, state_of

import ds_gradfix
from ds_gradfix.fixes import MEGATRON
from ds_gradfix.registry.releases import may_hold
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.megatron import jobs, layers, training
from ds_gradfix.verify.fixtures.megatron.parallel import (
    BIASED_EXPERTS,
    BOTH_OVERLAPS,
    CONTEXT,
    EXPERT,
    EXPERTS,
    FIXTURES,
    MULTI_TOKEN,
    PER_TOKEN,
    ROUTER_LOSSES,
    SEQUENCE,
    SEQUENCE_LOSS,
    WHOLE_EXPERTS,
    WITH_MULTI_TOKEN,
    gpt_fixture,
)
from ds_gradfix.verify.fixtures.megatron.stages import LinearStage, plain
from ds_gradfix.verify.trial import on_ranks

pytestmark = pytest.mark.slow
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
UNINITIALIZED = {"perform_initialization": False}
STALE = {"expert_tensor_parallel_size": None}  # as a trainer leaves it that copies its own settings over the config
CLIPPED = {"ddp": BOTH_OVERLAPS, "clip": 0.1}

RIGHT_ON_STOCK = [
    gpt_fixture("tensor_sequence_data", "", 4, run=SEQUENCE, tied=True, **CLIPPED),
    gpt_fixture("tensor_pipeline", "", 4, run={**SEQUENCE, **RECOMPUTE}, stages=2, tied=True, clip=0.1),
    gpt_fixture("expert_data", "", 4, model=ROUTER_LOSSES, run=EXPERT, **CLIPPED),
    gpt_fixture("frozen_whole_experts", "", 2, ">=0.13", model=EXPERTS, run=WHOLE_EXPERTS, frozen="expert"),
    gpt_fixture("stale_expert_size", "", 2, ">=0.13", model=EXPERTS, run=SEQUENCE, late=STALE, **CLIPPED),
    gpt_fixture("multi_token", "", 1, WITH_MULTI_TOKEN, model=MULTI_TOKEN),
    gpt_fixture("router_context", "", 2, ">=0.16", model=ROUTER_LOSSES, run=CONTEXT),
    gpt_fixture("context_per_token", "", run={**CONTEXT, **PER_TOKEN}),
]
MENDED = [
    gpt_fixture(
        "sequence_loss_split", "", 2, ">=0.11", model=SEQUENCE_LOSS, run={**SEQUENCE, **PER_TOKEN, **RECOMPUTE}
    ),
    gpt_fixture("router_context_per_token", "", model=ROUTER_LOSSES, run={**CONTEXT, **PER_TOKEN}),
    gpt_fixture("sequence_loss_context", "", 2, ">=0.11,<0.16", model=SEQUENCE_LOSS, run=CONTEXT),
    gpt_fixture("router_pipeline_per_token", "", 2, "<0.12", model=ROUTER_LOSSES, run=PER_TOKEN, stages=2),
    gpt_fixture("whole_experts", "", 2, ">=0.13", model=EXPERTS, run=WHOLE_EXPERTS, **CLIPPED),
    gpt_fixture("whole_biased_experts", "", 2, ">=0.15", model=BIASED_EXPERTS, run=WHOLE_EXPERTS, clip=0.1),
    gpt_fixture(
        "uninitialized_experts", "", 2, ">=0.10", model=EXPERTS, run={**WHOLE_EXPERTS, **EXPERT, **UNINITIALIZED}
    ),
    gpt_fixture(
        "averaged_whole_experts",
        "",
        4,
        ">=0.10,<0.13",
        model=EXPERTS,
        run={**WHOLE_EXPERTS, **EXPERT},
        ddp={"average_in_collective": True},
    ),
    gpt_fixture("masked_per_token", "", 1, WITH_MULTI_TOKEN, model=MULTI_TOKEN, run=PER_TOKEN, masked=1),
    gpt_fixture(
        "recomputed_mlp", "", 1, ">=0.12", run={"recompute_granularity": "selective", "recompute_modules": ["mlp"]}
    ),
    Fixture("two_freed_outputs", "", lambda device: layers.two_outputs(device, deallocate_pipeline_outputs=True), 1),
    Fixture("first_output_frozen", "", lambda device: layers.two_outputs(device, first_is_frozen=True), 1),
    Fixture(
        "indexer_per_token", "", lambda device: layers.indexer_loss(device, **PER_TOKEN), 1, runs_on="<0.19,>=0.16"
    ),
]


@pytest.fixture(autouse=True)
def _megatron():
    require(MEGATRON)


@pytest.mark.parametrize("fixture", RIGHT_ON_STOCK, ids=lambda fixture: fixture.name)
def test_a_job_that_stock_gets_right_keeps_every_bit(fixture):
    assert_proves(MEGATRON, fixture)


@pytest.mark.parametrize("fixture", MENDED, ids=lambda fixture: fixture.name)
def test_matches_one_rank(fixture):
    assert_right(MEGATRON, fixture)


@pytest.mark.parametrize("name", ["gpt_whole_biased_experts", "gpt_multi_token_embedding_rate"])
def test_the_check_does_not_doubt_a_mended_job(name):
    fixture = next(each for each in [*FIXTURES, *MENDED] if each.name == name)
    if obstacle := fixture.obstacle(MEGATRON):
        pytest.skip(obstacle)

    def work(device):
        build, checks = training.megatron_optimizer, []

        def checked(job, models):
            optimizer = build(job, models)
            checks.append(ds_gradfix.check(models, optimizer))
            return optimizer

        training.megatron_optimizer = checked
        fixture.run(device)
        return checks[0].report.verdict, checks[0].report.findings

    assert on_ranks(MEGATRON, work, fixture.ranks) == [("match", [])] * fixture.ranks


@pytest.mark.parametrize("stages", [1, 2])
def test_a_per_token_job_whose_loss_counts_no_tokens(stages):
    """Nothing is then divided by tokens. One stage keeps stock's scale, and the earlier of two cannot know."""
    if not may_hold("<0.12", state_of("megatron-router-token-count").version):
        pytest.skip("this release does not need the patch")

    def job(device):
        from megatron.core.transformer.moe import moe_utils

        config = jobs.start(device, stages, **ROUTER_LOSSES, **PER_TOKEN)
        stage = LinearStage(config, plain, torch.distributed.get_rank() == 0)
        logits = torch.ones(3, 4, requires_grad=True)
        (wanted,) = torch.autograd.grad(moe_utils.z_loss_func(logits, 1.0), logits)

        def forward(model, number):
            output = model(torch.ones(layers.SHAPE), None)
            return moe_utils.MoEAuxLossAutoScaler.apply(output, moe_utils.z_loss_func(logits, 1.0))

        jobs.run_schedule([stage], forward)
        assert "megatron-router-token-count" not in ds_gradfix.report()
        return [("logits", logits.grad, wanted)]

    refusal = "returns no token count" if stages > 1 else ""
    verdict = assert_right(MEGATRON, Fixture("no_count", "", job, stages, refusal=refusal))
    assert verdict.result == ("refused" if refusal else "ok")
