"""The check on Megatron-Core's DDP, optimizers and schedules, on real ranks."""

import collections
import functools
import os

import pytest
import torch
import torch.distributed as dist
from check_support import check_log, live_graph_nodes, require_check
from stand_ins.fused_accumulation import stand_in_for_fused_accumulation
from torch import nn

import _ds_gradfix_boot
import ds_gradfix
from ds_gradfix.checking.judging import causes
from ds_gradfix.checking.judging.step import NOTHING_ARRIVED
from ds_gradfix.checking.report import LOSS
from ds_gradfix.fixes import MEGATRON
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.fixtures.megatron import gpt, jobs
from ds_gradfix.verify.fixtures.megatron.stand_ins import stand_in_for_cuda_types
from ds_gradfix.verify.trial import PATCHED, STOCK, Plugin, on_ranks


def train(device, stages=1, chunks=1, ddp=(), frozen=gpt.NOTHING, plant=None, checks=True, raises=False, **options):
    """The check's report, and the weights after three steps of a tied GPT."""
    from megatron.core import distributed, optimizer

    stand_in_for_cuda_types()
    stand_in_for_fused_accumulation()
    ddp, config = dict(ddp), jobs.start(device, stages, chunks, **options)
    config.finalize_model_grads_func = distributed.finalize_model_grads
    models = []
    for chunk, stage in enumerate(range(dist.get_rank() % stages, stages * chunks, stages)):
        model = gpt.build(config, device, True, stage, stages * chunks, chunk if chunks > 1 else None)
        gpt.set_weights(model, stage, True, frozen)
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


class TokenWise(nn.Linear):
    """A stand-in for a transformer, whose attention needs Transformer Engine under context parallelism."""

    def set_input_tensor(self, received):
        pass


@pytest.mark.parametrize("is_sharded", [False, True])
def test_context_parallel_ranks(is_sharded):
    def work(device):
        from megatron.core import distributed, optimizer

        stand_in_for_cuda_types()
        config, verdicts = jobs.start(device, context_parallel_size=2), []
        config.finalize_model_grads_func = distributed.finalize_model_grads
        torch.manual_seed(0)
        model, own_part = TokenWise(8, 8), torch.randn(2, jobs.MICRO_BATCHES, 4, 8)[dist.get_rank()]
        model.config, model.model_type = config, None
        chunks = [jobs.data_parallel(config, model, use_distributed_optimizer=is_sharded)]
        settings = optimizer.OptimizerConfig(lr=0.01, clip_grad=0.0, use_distributed_optimizer=is_sharded)
        stepper = optimizer.get_megatron_optimizer(settings, chunks)
        check = ds_gradfix.check(chunks, stepper)
        for _ in range(2):
            chunks[0].zero_grad_buffer()
            stepper.zero_grad()
            jobs.run_schedule(chunks, lambda chunk, n: chunk(own_part[n]))
            stepper.step()
            verdicts.append(check.verdict)
            skip_the_reduction(chunks)
        return verdicts, None

    assert run(work=work)[0] == ["match", "mismatch"]


def test_layers_that_stock_recomputes_behind_a_frozen_embedding_get_none():
    report, _ = run(STOCK, ranks=1, frozen="^embedding|^output", **gpt.RECOMPUTE)
    assert {(each.ratio, each.cause) for each in report.findings} == {(0, causes.IN_CHECKPOINT)}
    assert all(".layers.0." in each.parameter for each in report.findings)


def keep_the_loss_alive(models):
    """As a router's auxiliary loss does, so that backward runs although it reaches no parameter."""
    models[0].module.register_forward_hook(lambda *call: call[-1] + torch.zeros((), requires_grad=True))


def test_a_job_whose_every_gradient_is_lost_in_a_checkpoint():
    report, _ = run(STOCK, frozen=r"^(?!.*layers\.)", plant=keep_the_loss_alive, **gpt.RECOMPUTE)
    assert (report.verdict, report.steps, report.audit_findings) == ("mismatch", [1, 2, 3], [])
    assert {(each.ratio, each.cause) for each in report.findings} == {(0, causes.IN_CHECKPOINT)}
    assert collections.Counter(each.step for each in report.findings) == {1: 12, 2: 12, 3: 12}


def test_a_job_without_gradients_for_an_unknown_reason_is_not_checked():
    def plant(models):
        models[0].module.register_forward_hook(lambda *call: call[-1].detach().requires_grad_())

    report, _ = run(STOCK, plant=plant)
    assert (report.verdict, report.reason) == ("not checked", NOTHING_ARRIVED)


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


def small_job(device, ddp=(), **options):
    from megatron.core import distributed, optimizer

    stand_in_for_cuda_types()
    config = jobs.start(device, **options)
    config.finalize_model_grads_func = distributed.finalize_model_grads
    torch.manual_seed(0)
    model = TokenWise(8, 8)
    model.config, model.model_type = config, None
    chunks = [jobs.data_parallel(config, model, **dict(ddp))]
    return chunks, optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=0.01, clip_grad=0.0), chunks)


def take_steps(chunks, stepper, count=3, before_step=lambda: None):
    for _ in range(count):
        chunks[0].zero_grad_buffer()
        stepper.zero_grad()
        jobs.run_schedule(chunks, lambda chunk, n: chunk(torch.full((4, 8), 1.0 + n + dist.get_rank())))
        before_step()
        stepper.step()


@pytest.mark.parametrize("is_rechained", [False, True])
def test_by_default_an_optimizer_is_checked_and_again_after_a_load(is_rechained):
    def work(device):
        from megatron.core.optimizer import ChainedOptimizer

        log, (chunks, stepper) = check_log(), small_job(device)
        stepper = ChainedOptimizer(list(stepper.chained_optimizers)) if is_rechained else stepper
        take_steps(chunks, stepper, 4)
        stepper.load_state_dict(stepper.state_dict())
        take_steps(chunks, stepper, 4)
        return [line.partition(",")[0] for line in log()], None

    assert run(Plugin(checks=True), 1, work)[0] == ["[ds_gradfix] check: match: 2 parameters in steps 1 to 3"] * 2


@pytest.mark.parametrize("is_the_scripts", [False, True])
def test_a_gross_error_stops_the_job_unless_the_script_has_made_it(is_the_scripts):
    def work(device):
        chunks, stepper = small_job(device)
        weight, buffer = chunks[0].module.weight, chunks[0].buffers[0]
        before = weight.tolist()
        if is_the_scripts:
            take_steps(chunks, stepper, before_step=lambda: buffer.grad_data.data.mul_(3))
        else:
            for bucket in buffer.buckets:
                bucket.gradient_scaling_factor *= 3  # as a fault of Megatron's would
            with pytest.raises(ds_gradfix.MismatchError, match="got 3 times their gradient"):
                take_steps(chunks, stepper)
        return weight.tolist() == before, None

    assert run(Plugin(checks=True), work=work)[0] is not is_the_scripts


@pytest.mark.parametrize(
    ("per_token", "counts", "kinds"),
    [(True, True, []), (False, True, ["mean-of-means"]), (True, False, ["mean-of-means", "loss-factor"])],
)
@pytest.mark.parametrize("parallel", [{}, {"tensor_model_parallel_size": 2}], ids=["replicas", "tensor_parallel"])
def test_the_weights_of_tokens(per_token, counts, kinds, parallel):
    def work(device):
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.pipeline_parallel.schedules import get_forward_backward_func

        chunks, stepper = small_job(device, calculate_per_token_loss=per_token, **parallel)
        check, replica = ds_gradfix.check(chunks, stepper, steps=1), parallel_state.get_data_parallel_rank()

        def forward(numbers, chunk):
            number = next(numbers)
            mask = (torch.arange(8) >= number + 3 * replica).float().view(4, 2)
            logits = chunk(torch.full((4, 2, 8), 1.0 + number + replica))
            losses = tensor_parallel.vocab_parallel_cross_entropy(logits * 1, torch.ones(4, 2, dtype=torch.long))

            def loss(losses):
                total, count = (losses * mask).sum(), mask.sum().int()
                return (total, count, {}) if counts else (total / count, torch.tensor(0), {})

            return losses, loss

        chunks[0].zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(range(3))],
            model=chunks,
            num_microbatches=3,
            seq_length=4,
            micro_batch_size=2,
        )
        stepper.step()
        return ([each.of for each in check.findings if each.parameter == LOSS], check.report.loss_is_judged), None

    assert run(work=work)[0] == (kinds, not kinds)
