"""ZeRO-3 ranks that run different modules train, once they serve one another."""

import functools
import threading

import pytest
import torch
import torch.distributed as dist
from check_support import require_check
from diverging_support import SHARDED, Pair, enabled, on_two_ranks  # noqa: F401
from support import assert_right, state_of
from zero_support import FOUR_BRANCHES, any_route, assert_matches, fixture_for, two_groups

import ds_gradfix
from ds_gradfix import State
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed import data_parallel
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, HALF_TOLERANCE, Net, train, trainer_loop, zero
from ds_gradfix.verify.fixtures.deepspeed.diverging_ranks import FIXTURES, PATCH_ID
from ds_gradfix.verify.fixtures.deepspeed.zero import Checkpointed
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

pytestmark = pytest.mark.usefixtures("enabled")
PREFETCH = zero(3, stage3_param_persistence_threshold=0, stage3_prefetch_bucket_size=50, stage3_max_reuse_distance=100)


def test_it_takes_the_place_of_lockstep():
    states = on_two_ranks(lambda: [state_of(name).state for name in (PATCH_ID, "zero-stage3-lockstep")])
    assert states[0] == [State.APPLIED, State.NOT_NEEDED]


@pytest.mark.parametrize(
    ("config", "ranks", "options"),
    [
        (zero(3, reduce_bucket_size=24), 3, {"optimizer": two_groups}),
        (zero(3, offload=True, reduce_scatter=False), 2, {"loop": trainer_loop}),
        ({**PREFETCH, **BF16}, 2, {"tolerance": HALF_TOLERANCE}),
        ({**SHARDED, "gradient_clipping": 0.1}, 2, {"model": functools.partial(Checkpointed, "abcd")}),
    ],
    ids=["persistent", "offload", "bf16", "reentrant and clipped"],
)
def test_any_route_on_any_rank(config, ranks, options):
    assert_matches(config, ranks, route=any_route, micro_batches=2, **options)


def test_ranks_that_part_after_the_order_is_recorded():
    assert_matches(PREFETCH, 2, route=lambda b: any_route(b) if b.step == 3 else "abc", micro_batches=1, steps=6)


class ReadsWeights(Net):
    def logits(self, x, route):
        return self.head(self.stem(x).tanh() @ self.branches[route].weight)


def test_a_weight_that_one_rank_first_reads_late_and_outside_its_module():
    assert_matches(SHARDED, 2, model=ReadsWeights, route=lambda b: "b" if b == (1, 2, 1) else "a", micro_batches=2)


def test_ranks_that_agree_keep_every_bit(monkeypatch):
    fixture = fixture_for({**PREFETCH, **BF16}, 3, route=lambda b: "abcd", micro_batches=2, tolerance=HALF_TOLERANCE)
    serving = assert_right(DEEPSPEED, fixture)
    monkeypatch.delenv("DS_GRADFIX_ENABLE")
    stock_races = state_of("zero-stage3-gather-wait").state is State.APPLIED
    assert serving.digests == assert_right(DEEPSPEED, fixture, PATCHED if stock_races else STOCK).digests


@pytest.mark.parametrize("offload", [False, True])
def test_a_rank_with_fewer_backward_passes_or_none(offload):
    def work():
        pair = Pair(zero(3, offload))
        for routes in (["ab", "b"], []), (["a"], ["b", "a", "ab"]), ([], ["a"]):
            pair.backward(*routes)
            pair.step()

    on_two_ranks(work)


def test_a_gradient_is_read_after_every_rank_has_added_to_it():
    def work():
        from deepspeed.utils import safe_get_full_grad

        pair = Pair()
        pair.backward(["a"], ["b", "a"])
        torch.testing.assert_close(safe_get_full_grad(pair.engine.head.weight), pair.plain.head.weight.grad)
        pair.step()

    on_two_ranks(work)


def test_a_union_of_buckets_is_reduced_in_pieces():
    def work():
        from deepspeed.runtime.zero import stage3

        sizes, reduce = [], stage3.reduce_scatter_coalesced

        def noting_sizes(tensors, group):
            sizes.append(sum(map(torch.numel, tensors)))
            return reduce(tensors, group)

        stage3.reduce_scatter_coalesced = noting_sizes
        pair = Pair(zero(3, reduce_bucket_size=40))
        pair.backward(["a"], ["b"])
        pair.step()
        return max(sizes)

    assert on_two_ranks(work) == [40, 40]


@pytest.mark.parametrize("wait", ["barrier", "load_checkpoint", "destroy_process_group", "exit"])
def test_a_waiting_rank_serves_one_that_evaluates_alone(wait, tmp_path):
    def work():
        import atexit

        import deepspeed

        atexit._clear()  # those of the process that this one was forked from
        pair = Pair()
        if wait == "load_checkpoint":
            pair.engine.save_checkpoint(tmp_path)
        pair.backward(["a"], ["b"])
        pair.step()
        if dist.get_rank() == 0:
            with torch.inference_mode():
                torch.testing.assert_close(pair.loss(pair.engine, 0, "ab"), pair.loss(pair.plain, 0, "ab"))
            with deepspeed.zero.GatheredParameters(pair.engine.stem.weight):
                torch.testing.assert_close(pair.engine.stem.weight, pair.plain.stem.weight)
        ways = {"load_checkpoint": lambda: pair.engine.load_checkpoint(tmp_path), "exit": atexit._run_exitfuncs}
        (ways.get(wait) or getattr(dist, wait))()

    on_two_ranks(work)


def test_a_reference_model_without_an_optimizer_runs_on_one_rank():
    def work():
        import deepspeed

        pair = Pair()
        torch.manual_seed(0)
        reference = deepspeed.initialize(model=Net(), config={"train_micro_batch_size_per_gpu": 1, **SHARDED})[0]
        if dist.get_rank() == 1:
            with torch.no_grad():
                torch.testing.assert_close(pair.loss(reference, 0, "b"), pair.loss(pair.plain, 0, "b"))
        pair.backward(["a"], ["b"])
        pair.step()

    on_two_ranks(work)


def test_collectives_of_some_ranks_or_of_another_thread_hold_no_round():
    def loop(engine, forwards):
        if not groups:
            groups.extend([dist.new_group([0, 1]), dist.new_group()])
        background = threading.Thread(target=dist.barrier, args=(groups[1],))
        background.start()
        if dist.get_rank() < 2:
            dist.barrier(groups[0])
        data_parallel.engine_loop(engine, forwards)
        background.join()

    groups = []
    assert_matches(SHARDED, 3, loop=loop, micro_batches=1, steps=1)


def test_without_a_route_between_hosts_the_rounds_use_the_jobs_own_group(monkeypatch):
    monkeypatch.setattr("ds_gradfix.peers.meeting.Meeting.first_way_that_works", lambda meeting: None)
    assert_matches(SHARDED, 2, route=any_route, micro_batches=1, steps=2)


def test_ranks_that_agree_hold_one_round_for_each_collective_of_zero3():
    def work(device):
        from ds_gradfix.fixes.deepspeed.stage3.diverging_ranks.team import current_team

        def loop(engine, forwards):
            before = current_team().channel.rounds
            data_parallel.engine_loop(engine, forwards)
            rounds.append(current_team().channel.rounds - before)

        rounds = []
        train(device, SHARDED, model=FOUR_BRANCHES, loop=loop, micro_batches=1)
        return rounds[-1], ds_gradfix.report().get(PATCH_ID)

    gathers_each_way, bucket, end_of_pass, step = 4, 1, 1, 1
    assert on_ranks(DEEPSPEED, work, 2)[0] == (2 * gathers_each_way + bucket + end_of_pass + step, None)


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.name)
def test_the_check_finds_a_match(fixture, monkeypatch):
    def start_checked(*args, start=data_parallel.start_engine):
        engine = start(*args)
        checks.append(ds_gradfix.check(engine))
        return engine

    def work(device):
        fixture.run(device)
        return checks[0].verdict, checks[0].report.steps

    require_check(DEEPSPEED)
    checks = []
    monkeypatch.setattr(data_parallel, "start_engine", start_checked)
    assert on_ranks(DEEPSPEED, work, fixture.ranks) == [("match", [1, 2, 3])] * fixture.ranks
