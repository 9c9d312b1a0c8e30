"""The gradient audit inside DeepSpeed, Megatron-Core and tensor_parallel, on real ranks."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from audit_support import hook_count, summary
from support import require
from torch import nn

import ds_gradfix
from ds_gradfix.checking.audit.findings import NO_GRADIENT, NON_FINITE
from ds_gradfix.fixes import DEEPSPEED, MEGATRON, TENSOR_PARALLEL
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, WIDTH, Net, start_engine, weights_of, zero
from ds_gradfix.verify.fixtures.tensor_parallel.shards import shard_of
from ds_gradfix.verify.trial import STOCK, on_ranks

pytestmark = pytest.mark.slow
AUDIT = {"gradfix": {"audit": True}}
OVERFLOWING = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
ENGINES = {
    "fp32": {},
    "fp16": OVERFLOWING,
    "bf16": BF16,
    "zero1_bf16": {**zero(1), **BF16},
    "zero1_fp16": {**zero(1), **OVERFLOWING},
    "zero2_fp16": {**zero(2), **OVERFLOWING},
    "zero2_offload": zero(2, offload=True),
    "zero3": zero(3),
    "zero3_fp16": {**zero(3), **OVERFLOWING},
}


def run_engines(work, config=None, ranks=2):
    require(DEEPSPEED)
    config = config or {}
    stage = config.get("zero_optimization", {}).get("stage", 0)
    needs = Fixture(
        "", "", work, runs_on_cpu=">=0.16.0" if stage == 3 else ">0.16.7" if "fp16" in config and not stage else ""
    )
    if obstacle := needs.obstacle(DEEPSPEED):
        pytest.skip(obstacle)
    return on_ranks(DEEPSPEED, lambda _: work(), ranks)


def audit_log():
    """Call the result for what the audit has logged since."""
    handler = BufferingHandler(1000)
    logging.getLogger("ds_gradfix").addHandler(handler)
    return lambda: "\n".join(text for record in handler.buffer if "audit," in (text := record.getMessage()))


def trained(config, route="ab", steps=10, spoil=lambda net: None):
    torch.manual_seed(0)
    net = Net()
    spoil(net)
    engine = start_engine(net, {"gradient_accumulation_steps": 2, **config})
    for _ in range(2 * steps):
        engine.backward(engine(*torch.randn(2, 3, WIDTH).to(next(net.parameters()).dtype), route))
        engine.step()
    return engine


def collectives_during(work):
    with torch.profiler.profile() as profile:
        result = work()
    return result, sum(event.name.startswith("c10d::") for event in profile.events())


@pytest.mark.parametrize("config", ENGINES.values(), ids=ENGINES)
def test_a_healthy_engine_is_quiet_and_unchanged(config):
    def work():
        said, plain = audit_log(), trained(config)
        audited = trained({**config, **AUDIT})
        assert said() == ""
        assert hook_count(audited) == hook_count(plain)
        assert all(map(torch.equal, weights_of(audited), weights_of(plain)))
        assert (audited.skipped_steps > 0) == ("fp16" in config)

    run_engines(work, config)


@pytest.mark.parametrize("config", ENGINES.values(), ids=ENGINES)
def test_an_unused_layer_is_named_on_each_rank(config):
    def work():
        said = audit_log()
        trained({**config, **AUDIT}, route="a")
        return said()

    assert run_engines(work, config) == [
        f"[ds_gradfix] audit, rank {rank}: 2 trainable parameters got no gradient in 3 steps\n"
        "  branches.b.weight, branches.b.bias: branches.b (Linear) was not seen to run"
        for rank in range(2)
    ]


def test_it_adds_no_collective():
    def work():
        trained(zero(3), steps=1)  # the first engine of a process sets up more
        return [collectives_during(lambda: trained({**zero(3), **flag}, "a", 4))[1] for flag in ({}, AUDIT)]  # noqa: B023

    for without, audited in run_engines(work, zero(3)):
        assert audited == without > 0


def spoil_stem(net):
    net.stem.bias.register_hook(lambda grad: grad * torch.nan)


@pytest.mark.parametrize("scaling", [{"initial_scale_power": 2}, {"loss_scale": 4}], ids=["dynamic", "static"])
def test_a_nan_that_no_loss_scale_cures_is_named(scaling):
    def work():
        said = audit_log()
        try:
            trained({**zero(1), **AUDIT, "fp16": {"enabled": True, **scaling}}, steps=51, spoil=spoil_stem)
        except Exception as error:
            assert "already at minimum" in str(error) or "skipped the last 25 steps" in str(error)
        return said()

    (text,) = run_engines(work, ranks=1)
    assert f"1 trainable parameter got {NON_FINITE}" in text
    assert text.endswith("\n  stem.bias")


def test_a_nan_under_bf16_is_named_at_once():
    def work():
        said = audit_log()
        trained({**zero(2), **BF16, **AUDIT}, steps=1, spoil=spoil_stem)
        return said()

    assert run_engines(work, ranks=1)[0].endswith(f"got {NON_FINITE} in 1 step\n  stem.bias")


def test_the_flag_is_for_its_own_engine_and_yields_to_the_environment(monkeypatch):
    def work():
        import deepspeed

        said = audit_log()
        deepspeed.DeepSpeedConfig({"train_batch_size": 1, **AUDIT})
        trained({}, route="a")
        with monkeypatch.context() as environment:
            environment.setenv("DS_GRADFIX", "0")
            trained(AUDIT, route="a")
        assert said() == ""
        trained({"gradfix": {"audit": True, "enabled": False}}, route="a")
        assert "branches.b.weight" in said()

    run_engines(work, ranks=1)


def test_a_model_built_under_zero_init():
    def work():
        import deepspeed

        config = {"train_micro_batch_size_per_gpu": 3, **zero(3), **AUDIT}
        with deepspeed.zero.Init(config_dict_or_path=config):
            net = Net()
        said, engine = audit_log(), start_engine(net, config)
        for _ in range(3):
            engine.backward(engine(*torch.randn(2, 3, WIDTH), "a"))
            engine.step()
        assert "2 trainable parameters got no gradient" in said()

    run_engines(work, zero(3))


class Bypass(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).detach()


@pytest.mark.parametrize("config", [{}, {**zero(1), **OVERFLOWING}], ids=["fp32", "zero1_fp16"])
def test_a_pipeline_names_the_stage(config):
    def work():
        from deepspeed.pipe import PipelineModule

        layers = [kind(WIDTH, WIDTH) for kind in (nn.Linear, nn.Linear, Bypass, nn.Linear)]
        module = PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
        said, engine = audit_log(), start_engine(module, {"gradient_accumulation_steps": 2, **config, **AUDIT})
        audit = ds_gradfix.audit(engine)
        for _ in range(10):
            engine.train_batch(iter([tuple(torch.randn(2, 3, WIDTH).to(layers[2 * dist.get_rank()].weight))] * 2))
        assert audit.finished
        return said(), summary(audit)

    first, (text, found) = run_engines(work, config)
    assert first == ("", {})
    assert "audit, rank 1, stage 1: 2 trainable parameters got no gradient" in text
    assert found == {"2.weight": (NO_GRADIENT, "2"), "2.bias": (NO_GRADIENT, "2")}


def test_stock_tensor_parallel_leaves_bloom_untrained():
    pytest.importorskip("pkg_resources", reason="tensor_parallel needs setuptools<81")
    require(TENSOR_PARALLEL)
    from transformers import BloomConfig, BloomForCausalLM

    model, ids = BloomForCausalLM(BloomConfig(vocab_size=32, hidden_size=16, n_head=2)), torch.randint(32, (2, 5))

    def work(device):
        shard = shard_of(model, device)
        audit, optimizer = ds_gradfix.audit(shard), torch.optim.SGD(shard.parameters(), lr=0.1)
        for _ in range(3):
            shard(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert audit.finished
        return summary(audit)

    assert on_ranks(TENSOR_PARALLEL, work, 2) == [{}, {}]
    layer = "transformer.h.0.mlp.dense_h_to_4h"
    for found in on_ranks(TENSOR_PARALLEL, work, 2, STOCK):
        assert found[f"{layer}.tp_wrapped_module.weight"] == (NO_GRADIENT, layer)
        assert found["transformer.h.0.post_attention_layernorm.weight"] == (NO_GRADIENT, layer)


@pytest.mark.parametrize(("chunks", "frozen"), [(1, "^embedding"), (2, "^embedding"), (2, "$^")])
def test_stock_megatron_trains_nothing_behind_a_frozen_embedding(monkeypatch, chunks, frozen):
    require(MEGATRON)
    from ds_gradfix.verify.fixtures.megatron import gpt, jobs

    def work(device):
        audits, run_schedule = [], jobs.run_schedule

        def three_audited_steps(models, forward):
            hooks = [hook_count(model) for model in models]
            audits.append(ds_gradfix.audit(models))
            for _ in range(3):
                for model in models:
                    model.zero_grad_buffer()
                run_schedule(models, forward)
            assert audits[0].finished
            assert [hook_count(model) for model in models] == hooks

        monkeypatch.setattr(jobs, "run_schedule", three_audited_steps)
        gpt.gpt(device, frozen, chunks=chunks, batch_p2p_comm=False, **gpt.RECOMPUTE)
        return audits[0].findings

    assert on_ranks(MEGATRON, work, 2) == [[], []]
    if frozen == "^embedding" and may_hold(">=0.12", installed_version(MEGATRON)):  # before that, stock crashes
        first, second = on_ranks(MEGATRON, work, 2, STOCK)
        decoder = "chunk0.module.decoder" if chunks > 1 else "module.decoder"
        assert {finding[1:5] for finding in first} == {(NO_GRADIENT, 0, 0, decoder)}
        assert f"{decoder}.layers.0.mlp.linear_fc1.weight" in [finding.parameter for finding in first]
        assert "reentrant checkpoint" in first[0].cause
        assert second == []
