"""What real trainers ask of a GPU besides arithmetic: random numbers, device meshes, and their own start-up."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from command_support import free_port
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import _ds_gradfix_boot
from ds_gradfix.fixes import MEGATRON
from ds_gradfix.verify.fixtures.megatron import jobs
from emulated.ranks import on_emulated_ranks, run_emulated_ranks

DRAWS = {
    "rand": lambda device: torch.rand(32, device=device),
    "dropout": lambda device: torch.nn.functional.dropout(torch.ones(32, device=device)),
    "normal_": lambda device: torch.empty(32, device=device).normal_(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_each_device_has_a_generator_of_its_own(draw):
    def work(device):
        torch.manual_seed(1)
        on_the_cpu, others, own = torch.get_rng_state(), torch.cuda.get_rng_state(1), torch.cuda.get_rng_state()
        first, second = draw(device).tolist(), draw(device).tolist()
        assert torch.equal(on_the_cpu, torch.get_rng_state()) and torch.equal(others, torch.cuda.get_rng_state(1))
        torch.cuda.set_rng_state(own)
        restored = draw(device).tolist()
        torch.cuda.manual_seed(1)
        return first, restored, draw(device).tolist(), second, draw("cpu").tolist()

    ((first, restored, seeded_again, second, on_the_cpu),) = run_emulated_ranks(work, 1)
    assert first == restored == seeded_again
    assert first not in (second, on_the_cpu)


def test_dropout_under_tensor_parallelism_differs_only_inside_the_parallel_region():
    def work(device):
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        torch.manual_seed(dist.get_rank())
        jobs.start(device, tensor_model_parallel_size=2)
        with get_cuda_rng_tracker().fork():
            inside = DRAWS["dropout"](device).tolist()
        return inside, DRAWS["dropout"](device).tolist()

    insides, outsides = zip(*on_emulated_ranks(MEGATRON, work, 2))
    assert (insides[0] != insides[1], outsides[0] == outsides[1]) == (True, True)


@pytest.mark.parametrize("eager", [False, True])
def test_tensors_are_spread_over_a_device_mesh(eager):
    def work(device):
        mesh = init_device_mesh("cuda", (1, 2), mesh_dim_names=("data", "tensor"))["tensor"]
        values = torch.arange(4.0, device=device)
        summed = DTensor.from_local(values, mesh, [Partial()])
        results = distribute_tensor(values, mesh, [Shard(0)]), summed, summed.redistribute(mesh, [Shard(0)])
        return [each.full_tensor().tolist() for each in results]

    assert run_emulated_ranks(work, 2, eager) == [[[0, 1, 2, 3], [0, 2, 4, 6], [0, 2, 4, 6]]] * 2


def python(*arguments, **variables):
    command, environment = [sys.executable, *map(str, arguments)], {**os.environ, **variables}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_accelerate_connects_before_it_sets_the_device(tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "job.py").write_text(
        "import accelerate, torch\n"
        "accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(zero_stage=2))\n"
        "accelerator.wait_for_everyone()\n"
        "accelerator.print(accelerator.gather(torch.tensor([accelerator.device.index], device='cuda')).tolist())\n"
    )
    launch = "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"
    assert "[0, 1]" in python(*launch, "--master_port", free_port(), tmp_path / "job.py", GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("order", ["{emulator}:{user}", "{plugin}:{emulator}:{user}"])
def test_the_users_sitecustomize_runs_too(tmp_path, order):
    (tmp_path / "sitecustomize.py").write_text("print('the users')")
    plugin = Path(_ds_gradfix_boot.__file__).with_name("site_hook")
    search_path = order.format(emulator=os.environ["PYTHONPATH"], plugin=plugin, user=tmp_path)
    script = "from stand_ins import emulated_cuda; print(emulated_cuda.is_on())"
    assert python("-c", script, PYTHONPATH=search_path) == "the users\nTrue\n"
