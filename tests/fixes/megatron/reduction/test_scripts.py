"""Megatron-Core's DDP with `overlap_grad_reduce`, under scripts that are right on stock and must stay so."""

import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
from support import assert_right, require

from ds_gradfix.fixes import MEGATRON
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.megatron import jobs
from ds_gradfix.verify.fixtures.megatron.overlap import BUCKET_FOR_EACH_LAYER, loss_along, make_layers
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import on_ranks

ALL = [0, 1, 2]


@pytest.fixture(autouse=True)
def megatron():
    require(MEGATRON)


class Model:
    """Three layers in a bucket each, beside their single-process twin."""

    def __init__(self, config, experts=()):
        torch.manual_seed(0)
        self.layers = make_layers("cpu")
        self.twin, self.rows = copy.deepcopy(self.layers), []
        for index in experts:
            self.layers[index].weight.allreduce = False
        self.ddp = jobs.data_parallel(config, self.layers, **BUCKET_FOR_EACH_LAYER)

    def backward(self, route=lambda rank: ALL):
        """Returns how many reductions had begun when it ended."""
        self.twin.zero_grad()
        for rank in (rank for rank in range(2) if route(rank)):
            x = torch.full([jobs.WIDTH], 1.0 + rank + len(self.rows)).sin()
            (loss_along(self.twin, route(rank), x) / 2).backward()
            if rank == dist.get_rank():
                loss_along(self.layers, route(rank), x).backward()
        groups = self.ddp.bucket_groups + self.ddp.expert_parallel_bucket_groups
        return sum(group.grad_reduce_handle is not None for group in groups)

    def finish(self):
        self.ddp.finish_grad_sync()
        self.rows += [("", jobs.gradient(p), q.grad) for p, q in zip(self.layers.parameters(), self.twin.parameters())]

    def step(self, route=lambda rank: ALL):
        self.ddp.zero_grad_buffer()
        early = self.backward(route)
        self.finish()
        return early

    def clear_by_hand(self):
        for weight in self.layers.parameters():
            weight.main_grad.zero_()


def run(script, models=1, **options):
    """What `script` returns on each rank, once all its gradients have proved right."""

    def work(device):
        config = jobs.start(device)
        made = [Model(config, **options) for _ in range(models)]
        result = script(*made)
        assert compare([row for model in made for row in model.rows]).error < 1e-5
        return result

    return on_ranks(MEGATRON, work, 2)


@pytest.mark.parametrize("experts", [(), (1,)])
def test_the_layer_that_runs_first_may_be_registered_last(experts):
    def script(model):
        early = []
        model.layers[2].weight.register_hook(
            lambda _: early.append(
                sum(group.grad_reduce_handle is not None for group in model.ddp.param_to_bucket_group.values())
            )
        )
        for _ in range(2):
            model.step(lambda rank: [2, 0, 1])
        return early

    assert run(script, experts=experts) == [[0, 2]] * 2


def test_a_layer_that_is_never_used_holds_up_no_other():
    assert run(lambda model: [model.step(lambda rank: [0, 1]) for _ in range(3)]) == [[0, 2, 2]] * 2


def test_a_layer_that_joins_later_overlaps_from_its_second_step():
    routes = [[0, 1], ALL, ALL]
    assert run(lambda model: [model.step(lambda rank, r=route: r) for route in routes]) == [[0, 2, 3]] * 2


def test_an_idle_model_costs_no_overlap():
    def script(model, idle):
        idle.step()
        idle.ddp.zero_grad_buffer()
        return [model.step() for _ in range(4)]

    assert run(script, models=2) == [[0, 3, 3, 3]] * 2


@pytest.mark.parametrize("clears", ["before", "after", "both first"])
def test_models_that_take_turns_all_overlap(clears):
    def script(critic, actor):
        for _ in range(3):
            early = []
            for model in (actor, critic) if clears == "both first" else ():
                model.ddp.zero_grad_buffer()
            for model in [critic, actor] if clears == "both first" else [critic, critic, critic, actor]:
                if clears == "before":
                    model.ddp.zero_grad_buffer()
                early.append(model.backward())
                model.finish()
                if clears == "after":
                    model.ddp.zero_grad_buffer()
        return set(early)

    assert run(script, models=2) == [{3}] * 2


@pytest.mark.parametrize("finished_first", [0, 1])
def test_models_that_took_turns_then_run_on_different_ranks_at_once(finished_first):
    def script(*models):
        for model in models * 2:
            model.step()
        for model in models:
            model.ddp.zero_grad_buffer()
        for owner, model in enumerate(models):
            model.backward(lambda rank, owner=owner: ALL if rank == owner else [])
        os.environ["DS_GRADFIX_TIMEOUT"] = "0.05"
        time.sleep(0.2 * (dist.get_rank() == 0))
        for model in models[:: -1 if finished_first else 1]:
            model.finish()

    run(script, models=2)


def test_gradients_cleared_by_hand():
    def script(model):
        if not hasattr(model.ddp.bucket_groups[0], "is_first_batch"):
            return model.step()  # older releases need zero_grad_buffer
        for _ in range(3):
            model.clear_by_hand()
            model.backward()
            model.finish()

    run(script)


def test_gradients_cleared_by_hand_and_sent_by_hand():
    def script(model):
        model.step()
        model.step()
        model.clear_by_hand()
        with model.ddp.no_sync():
            model.backward()
        model.ddp.start_grad_sync()
        model.finish()

    run(script)


@pytest.mark.parametrize("steps_before", [1, 2])
def test_a_forgotten_clearing_stays_an_error(steps_before):
    def script(model):
        for _ in range(steps_before):
            model.step()
        model.backward()
        model.finish()
        model.step()

    with pytest.raises(RanksCrashed, match="a step began without zero_grad_buffer"):
        run(script)


def test_a_restart_with_a_spare_process(tmp_path):
    def work(device):
        process, rows = dist.get_rank(), []
        dist.barrier()  # or a rank could leave while another is still connecting to it
        for attempt, members in enumerate([(0, 1), (0, 2)]):
            if dist.is_initialized():
                dist.destroy_process_group()
            if process in members:
                store = dist.FileStore(str(tmp_path / str(attempt)), 2)
                dist.init_process_group("gloo", store=store, rank=members.index(process), world_size=2)
                model = Model(jobs.start(device))
                assert [model.step(), model.step()] == [0, 3]
                model.ddp.zero_grad_buffer()  # the step that the restart cuts short
                rows += model.rows
                dist.barrier()
        return rows

    assert_right(MEGATRON, Fixture("restart", "", work, ranks=3))
