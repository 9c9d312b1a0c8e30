"""The check on Megatron-Core's DDP, optimizers and schedules, on real ranks."""

import functools
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from check_support import check_log, live_graph_nodes, require_check
from torch import nn

import _ds_gradfix_boot
import ds_gradfix
from ds_gradfix.checking.judging import causes
from ds_gradfix.fixes import MEGATRON
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.fixtures.megatron import gpt, jobs
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks


def stand_in_for_cuda_types():
    """The optimizers take only tensors that call themselves CUDA tensors."""
    kind = torch.Tensor.type
    torch.Tensor.type = lambda t, *a, **k: kind(t, *a, **k) if a or k else kind(t).replace("torch.", "torch.cuda.")


def stand_in_for_fused_accumulation():
    """Apex's kernel adds a weight's gradient straight to `main_grad`."""
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs, gradient, main_grad):
        main_grad += gradient.t() @ inputs

    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)


def train(device, stages=1, chunks=1, ddp=(), frozen=gpt.NOTHING, plant=None, checks=True, raises=False, **options):
    """The check's report, and the weights after three steps of a tied GPT."""
    from megatron.core import distributed, optimizer

    stand_in_for_cuda_types()
    stand_in_for_fused_accumulation()
    ddp, config = dict(ddp), jobs.start(device, stages, chunks, **options)
    config.finalize_model_grads_func = distributed.finalize_model_grads
    models = []
    for chunk, stage in enumerate(range(dist.get_rank() % stages, stages * chunks, stages)):
        model = gpt._build(config, device, True, stage, stages * chunks, chunk if chunks > 1 else None)
        gpt._set_weights(model, stage, True, frozen)
        models.append(jobs.data_parallel(config, model.to(config.params_dtype), **ddp))
    settings = optimizer.OptimizerConfig(
        lr=0.01, clip_grad=0.1, bf16=config.bf16, use_distributed_optimizer="use_distributed_optimizer" in ddp
    )
    stepper = optimizer.get_megatron_optimizer(settings, models)
    plant and plant(models)
    check = ds_gradfix.check(models, stepper, raise_on_mismatch=raises) if checks else None
    torch.manual_seed(dist.get_rank() // stages)
    tokens = torch.randint(gpt.VOCABULARY, (jobs.MICRO_BATCHES, jobs.BATCH, jobs.LENGTH))
    positions = torch.arange(jobs.LENGTH).repeat(jobs.BATCH, 1)
    future = (positions[0, None, :] > positions[0, :, None])[None, None]
    for _ in range(3):
        for model in models:
            model.zero_grad_buffer()
        stepper.zero_grad()
        jobs.run_schedule(models, lambda model, n: model(tokens[n], positions, future, labels=tokens[n]))
        stepper.step()
    return check and check.report, [weight.tolist() for model in models for weight in model.parameters()]


def run(plugin=PATCHED, ranks=2, work=train, **options):
    require_check(MEGATRON)
    if not may_hold(">=0.13", installed_version(MEGATRON)):
        pytest.skip("older releases of the optimizer need a GPU or Transformer Engine")
    reports, weights = zip(*on_ranks(MEGATRON, functools.partial(work, **options), ranks, plugin))
    assert reports.count(reports[0]) == len(reports)
    return reports[0], weights


@pytest.mark.parametrize(
    "options",
    [
        {"ddp": {"use_distributed_optimizer": True, "overlap_grad_reduce": True}, "gradient_accumulation_fusion": True},
        {"ddp": {"grad_reduce_in_fp32": True}, "bf16": True, "params_dtype": torch.bfloat16},
        {"stages": 2, "chunks": 2},
    ],
    ids=["distributed_optimizer_fused", "bf16", "virtual_stages"],
)
def test_a_right_job_matches_and_keeps_every_bit(options):
    report, weights = run(**options)
    assert (report.verdict, report.steps, report.not_covered) == ("match", [1, 2, 3], [])
    assert weights == run(checks=False, **options)[1]


def test_no_graph_outlives_its_step():
    def work(device):
        count = live_graph_nodes()
        return train(device, stages=2)[0].verdict, count()

    assert run(work=work) == ("match", (0, 0))


def skip_the_reduction(models):
    models[0].finish_grad_sync = lambda *args, **kwargs: None


def test_a_skipped_reduction_raises_on_all_ranks():
    def work(device):
        with pytest.raises(ds_gradfix.MismatchError) as raised:
            train(device, plant=skip_the_reduction, raises=True)
        return str(raised.value), None

    assert "MISMATCH in step 1" in (message := run(work=work)[0]) and causes.UNEVEN in message


def test_layers_that_stock_recomputes_behind_a_frozen_embedding_get_none():
    report, _ = run(STOCK, ranks=1, frozen="^embedding|^output", **gpt.RECOMPUTE)
    assert {(each.ratio, each.cause) for each in report.findings} == {(0, causes.IN_CHECKPOINT)}
    assert all(".layers.0." in each.parameter for each in report.findings)


def test_the_variable_checks_an_optimizer_as_it_is_built():
    def work(device):
        os.environ["DS_GRADFIX_CHECK"] = "1"
        _ds_gradfix_boot.start()
        log = check_log()
        train(device, checks=False)
        return log(), None

    (said,) = run(ranks=1, work=work)[0]
    assert "check: match: 16 parameters in steps 1 to 3" in said


def test_what_is_neither_an_engine_nor_megatrons_is_refused():
    model = nn.Linear(1, 1)
    with pytest.raises(ds_gradfix.SettingsError, match="takes a DeepSpeed engine, or Megatron-Core's"):
        ds_gradfix.check(model, torch.optim.SGD(model.parameters(), lr=1))
