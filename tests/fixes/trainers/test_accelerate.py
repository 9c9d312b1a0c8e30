"""A loop of one's own with the real accelerate, against plain PyTorch, and the flag in accelerate's YAML file."""

import json
import os
import sys
from functools import partial

import pytest
import torch
import trainer_jobs as jobs
from support import assert_right
from trainer_jobs import TOLERANCE, Job, Reference, run

import ds_gradfix
from _ds_gradfix_boot.config_watch import CARRIER
from ds_gradfix.fixes import ACCELERATE
from ds_gradfix.verify.fixtures.accelerate import clipping as fixtures
from ds_gradfix.verify.fixtures.deepspeed.both_ways import Layers, batch
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import zero
from ds_gradfix.verify.ranks import RanksCrashed, run_ranks
from ds_gradfix.verify.trial import on_ranks

pytestmark = pytest.mark.slow
DATA = torch.randn(jobs.ROWS, 2, 4, generator=torch.Generator().manual_seed(0))
YAML = """\
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: 'no'
num_machines: 1
num_processes: 1
main_process_ip: 127.0.0.1
main_process_port: 0
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: 4
  gradient_clipping: 0.0
  offload_optimizer_device: cpu
  zero3_init_flag: false
  {flag}
"""


@pytest.fixture(autouse=True)
def _preloaded():
    jobs.preload("accelerate.commands.launch")


def loss_of(model, rows=DATA):
    return (model(rows[:, 0]) - rows[:, 1]).square().mean()


def loop(job=None, environment=(), asks_for=None, max_norm=None):
    """With no `job`, the settings come from the environment, as `accelerate launch` gives them."""
    import accelerate

    os.environ.update(environment)
    choose = accelerate.PartialState._prepare_backend  # stand-in: accelerate has no backend for DeepSpeed on the CPU
    accelerate.PartialState._prepare_backend = lambda state, cpu=False, *rest: choose(state, True, *rest)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
    reference = Reference(model, loss_of, max_norm)
    plugin = accelerate.DeepSpeedPlugin(job and jobs.deepspeed_config(job), zero3_init_flag=False)
    plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = False  # DeepSpeed's own would have to be compiled
    plugin.deepspeed_config["zero_optimization"].update(reduce_bucket_size=1000, allgather_bucket_size=1000)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=jobs.ACCUMULATION)
    loader = torch.utils.data.DataLoader(DATA, jobs.MICRO_BATCH)
    engine, optimizer, loader = accelerator.prepare(model, jobs.sgd(model), loader)
    for _ in range(jobs.STEPS):
        for rows in loader:
            with accelerator.accumulate(engine):
                accelerator.backward(loss_of(engine, rows))
                if asks_for and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(engine.parameters(), asks_for)
                optimizer.step()
                optimizer.zero_grad()
    jobs.assert_ran(engine, job or Job(offload=True))
    return reference.updates_beside(model)


@pytest.mark.parametrize("job", [Job(1), Job(3)], ids=["zero1", "zero3"])  # the tests below have ZeRO-2
def test_the_flag_alone_gives_one_processs_update(job):
    assert run(loop, job._replace(clipping=0.0))[0].error < TOLERANCE


@pytest.mark.parametrize(("clipping", "limit"), [(0.0, 0.05), (0.1, 0.05), (0.05, 0.05), (0.02, 0.02)])
def test_the_lower_limit_counts_and_a_change_is_told_once(clipping, limit):
    result, log = run(loop, Job(clipping=clipping), asks_for=0.05, max_norm=limit)
    assert result.error < TOLERANCE
    assert sum("clipped at 0.05, as the script" in line for line in log) == (clipping != limit)


def in_two_parts(clip, model, optimizer):
    clip(model.head.parameters(), 0.1)
    clip(model.stem.parameters(), 0.02, norm_type=float("inf"))
    optimizer.step()


@pytest.mark.parametrize("stage", [0, 3])
def test_requests_for_parts_of_the_model(stage):
    config = {**zero(stage), "gradient_clipping": 0.0}
    assert_right(
        ACCELERATE, fixtures.FIXTURES[0]._replace(run=partial(fixtures.loop, config=config, step=in_two_parts))
    )


def test_a_script_that_never_steps_has_its_weights_when_it_looks_and_is_told_if_it_clips_too_late():
    def work(device):
        import accelerate

        config = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 1, "gradient_clipping": 0.0}
        accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin({**config, **zero(2)}))
        model = Layers()
        engine, _ = accelerator.prepare(model, jobs.sgd(model))
        accelerator.backward(engine(batch(engine, 0)).sum())
        assert not model.state_dict()["head.bias"].equal(Layers().head.bias)
        accelerator.backward(engine(batch(engine, 1)).sum())
        assert engine.global_steps == 2
        with pytest.raises(ds_gradfix.GradfixError, match="came after DeepSpeed had taken the step"):
            accelerator.clip_grad_norm_(model.parameters(), 0.1)

    on_ranks(ACCELERATE, work, 1)


def launched_with(flag, folder):
    """What the real `accelerate launch` adds to the environment of a job."""
    (folder / "a.yaml").write_text(YAML.format(flag=flag))
    (folder / "job.py").write_text("import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w'))")

    def launch():
        from accelerate.commands.launch import main

        sys.argv = ["launch", "--config_file", *(str(folder / name) for name in ("a.yaml", "job.py", "out.json"))]
        main()

    run_ranks(launch, 1, idle_limit=None)
    found = json.loads((folder / "out.json").read_text())
    return {name: value for name, value in found.items() if name.startswith(("ACCELERATE_", "DS_GRADFIX"))}


def test_the_flag_among_inline_settings_reaches_the_job(tmp_path):
    environment = launched_with("gradfix: true", tmp_path)

    def loop_that_ends_patched(**options):
        rows = list(loop(**options))
        assert any(row.state is ds_gradfix.State.APPLIED for row in ds_gradfix.status() if row.framework == "deepspeed")
        return rows

    result, _ = run(loop_that_ends_patched, environment=environment)
    assert result.error < TOLERANCE


def test_so_do_its_options(tmp_path):
    environment = launched_with("gradfix: {disable: [zero-bucket-order]}", tmp_path)
    log = "\n".join(run(loop, environment=environment)[1])
    assert "zero-bucket-order is NOT applied" in log


def test_a_misspelt_flag_is_an_error(tmp_path):
    with pytest.raises(RanksCrashed, match="did you mean 'gradfix'"):
        run(loop, environment=launched_with("grad_fix: true", tmp_path))


def test_a_launcher_without_the_plugin_is_named(monkeypatch):
    from _ds_gradfix_boot import config_watch

    monkeypatch.setenv("ACCELERATE_CONFIG_DS_FIELDS", "zero_stage,gradfix")
    for name in (CARRIER, "DS_GRADFIX"):
        monkeypatch.delenv(name, raising=False)
    assert config_watch._flag_from_accelerate(is_loaded=True) == {}
    with pytest.raises(ds_gradfix.SettingsError, match="`accelerate launch` ran without ds_gradfix"):
        config_watch._flag_from_accelerate(is_loaded=False)
