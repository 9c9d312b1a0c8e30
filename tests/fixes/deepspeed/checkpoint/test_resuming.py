"""Each way of loading under each wrapper, and checkpoints that cross between stock and the plugin."""

import functools
from dataclasses import replace

import pytest
import torch
from support import assert_right, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as m
from ds_gradfix.verify.fixtures.deepspeed import resuming as r
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, weights_of, zero
from ds_gradfix.verify.fixtures.deepspeed.half_precision import FP16_ON_CPU, STATIC_SCALE
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.deepspeed.resuming import Resumed
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

JOBS = {
    "fp16": Resumed(STATIC_SCALE),
    "bf16": Resumed(BF16),
    "bf16_experts": Resumed(BF16, model=r.RampsWithExperts),
    "bf16_optimizer": Resumed(BF16, is_pipeline=True),
    "zero2_offload": Resumed({**BF16, **zero(2, offload=True)}),
    "zero3": Resumed({**BF16, **r.ZERO3}, frozen=True),
}


@pytest.fixture(autouse=True)
def _deepspeed(monkeypatch):
    require(DEEPSPEED)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # old releases leave torch.load's default alone


def is_release(releases):
    return may_hold(releases, installed_version(DEEPSPEED))


@pytest.mark.parametrize("name", JOBS)
def test_each_way_of_loading_an_older_tag(name):
    def run(device):
        with r.shared_folder() as folder:
            replace(JOBS[name], saves_again=True).save(folder, device)
            ways = ({}, r.NO_STATES, r.MODULE_ONLY)
            return [row for load in ways for row in replace(JOBS[name], load=load).go_on(folder, device)]

    assert_right(DEEPSPEED, JOBS[name].fixture(name, "", 2, runs_on_cpu=FP16_ON_CPU)._replace(run=run))


def cross(job, folder, saver, loader, ranks=2):
    on_ranks(DEEPSPEED, functools.partial(job.save, folder), ranks, saver)
    assert_right(DEEPSPEED, job.fixture("load", "", ranks)._replace(run=functools.partial(job.go_on, folder)), loader)


def trained_and_saved(job, folder, device):
    engine = job.start(0, device)
    job.step(engine, 4)
    engine.save_checkpoint(folder)
    return weights_of(engine)[0].tolist()


def loaded(job, folder, options, device):
    engine = job.start(16, device)
    engine.load_checkpoint(folder, **options)
    return weights_of(engine)[0].tolist()


@pytest.mark.parametrize("name", ["bf16", "bf16_optimizer", "zero3"])
@pytest.mark.parametrize("plugins", [(PATCHED, STOCK), (STOCK, PATCHED)], ids=["to_stock", "from_stock"])
def test_checkpoints_load_with_and_without_the_plugin(name, plugins, tmp_path):
    job, folder, (saver, loader) = JOBS[name], str(tmp_path), plugins
    if name == "zero3" or not is_release(">=0.17.6,<0.18.6" if name == "bf16" else ">=0.17.6"):
        return cross(job, folder, saver, loader)
    # Here stock's own steps or loads are wrong, so only the weights can be compared.
    options = r.MODULE_ONLY if loader is STOCK and name == "bf16_optimizer" and is_release(">=0.18.5") else {}
    if loader is STOCK and is_release("==0.17.6"):
        pytest.skip("stock cannot load its own checkpoint")
    saved = on_ranks(DEEPSPEED, functools.partial(trained_and_saved, job, folder), 2, saver)
    assert on_ranks(DEEPSPEED, functools.partial(loaded, job, folder, options), 2, loader) == saved


@pytest.mark.parametrize("name", ["bf16", "bf16_optimizer"])
def test_a_checkpoint_without_moments_gives_its_weights_and_a_warning(name, tmp_path):
    def go_on(device):
        engine = JOBS[name].start(16, device)
        with pytest.warns(UserWarning, match="moments and step counts start afresh"):
            engine.load_checkpoint(str(tmp_path))
        JOBS[name].step(engine, 0)
        return weights_of(engine)[0].tolist()

    if not is_release(">=0.17.6,<0.18.5"):
        pytest.skip("stock saves the moments")
    saved = on_ranks(DEEPSPEED, functools.partial(trained_and_saved, JOBS[name], str(tmp_path)), 1, STOCK)
    assert on_ranks(DEEPSPEED, go_on, 1) == saved


def test_ulysses_loads_what_stock_saved(tmp_path):
    if not is_release(">=0.18.2"):
        pytest.skip("Ulysses cannot save")
    cross(Resumed(zero(2), mpu=r.ulysses), str(tmp_path), STOCK, PATCHED)


def test_hpz_computes_with_weights_that_were_written_while_gathered():
    def work(device):
        import deepspeed

        engine = Resumed(r.HPZ, born_partitioned=True).start(0, device)
        with deepspeed.zero.GatheredParameters(list(engine.module.parameters()), modifier_rank=0):
            for param in engine.module.parameters():
                param.data.fill_(1)
        return float(engine(1.0))

    assert on_ranks(DEEPSPEED, work, 2) == [2 * r.SIZE] * 2


def test_a_bf16_pipeline_without_zero_goes_on_as_if_it_had_not_stopped():
    pipeline = Pipeline(m.frozen_first_stage, m.tokens, config=m.BF16)

    def work(device):
        first, second = pipeline.start(), pipeline.start()
        pipeline.train(*first, range(1))
        with r.shared_folder() as folder:
            first[0].save_checkpoint(folder)
            second[0].load_checkpoint(folder)
        for each in (first, second):
            pipeline.train(*each, range(1, 2))
        return [[weight.tolist() for weight in weights_of(engine)] for engine, _ in (first, second)]

    for unbroken, resumed in on_ranks(DEEPSPEED, work, 2):
        assert resumed == unbroken


def test_a_frozen_stage_saves_the_placeholders_of_the_first_release(tmp_path):
    """A load matches optimizer state to these by position and size, so with any other it could not read 0.1.0's."""
    pipeline = Pipeline(m.frozen_first_stage, m.tokens, replicas=2, config=m.ZERO1)

    def save(device):
        engine, layers = pipeline.start()
        pipeline.train(engine, layers, range(1))
        engine.save_checkpoint(str(tmp_path), "tag")

    on_ranks(DEEPSPEED, save, 4)
    model = torch.load(tmp_path / "tag" / "mp_rank_00_model_states.pt")
    assert [dict(group) for group in model["param_shapes"]] == [{"_gradfix_placeholder_0": (8,)}]
    for replica in range(2):
        state = torch.load(tmp_path / "tag" / f"zero_pp_rank_{replica}_mp_rank_00_optim_states.pt")
        state = state["optimizer_state_dict"]
        assert [tuple(part.shape) for part in state["single_partition_of_fp32_groups"]] == [(4,)]
        assert [group["params"] for group in state["base_optimizer_state"]["param_groups"]] == [[0]]
    layer_files = (tmp_path / "tag").glob("layer_*")
    assert {name for path in layer_files for name in torch.load(path)} == {"weight", "linear.weight", "linear.bias"}
