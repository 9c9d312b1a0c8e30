"""No job is worse with the plugin than without. Set DS_GRADFIX_TEST_JOBS, and DS_GRADFIX_TEST_SEED, for a long run."""

import collections
import os

import pytest
from hypothesis import HealthCheck, given, seed, settings
from jobs.harm import assert_no_harm
from jobs.job import CLEARS, SWAPS, Action, Config, Job, Model
from jobs.strategies import jobs, release_is
from support import require

from ds_gradfix.fixes import DEEPSPEED

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _deepspeed():
    require(DEEPSPEED)


def test_drawn_jobs():
    endings = collections.Counter()

    @seed(os.environ.get("DS_GRADFIX_TEST_SEED", "0"))
    @settings(
        max_examples=int(os.environ.get("DS_GRADFIX_TEST_JOBS", "30")),
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(jobs())
    def run(job):
        endings[assert_no_harm(job)] += 1

    run()
    for (stock, patched), count in endings.most_common():
        print(f"{count:5} {stock} on stock, {patched} patched")
    assert endings["right", "right"], "no job was right on stock, so no bits were compared"


def second_step(*actions):
    return (), actions, (), ()


FP32_SUMS = Config(stage=1, ranks=2, precision="bf16", fp32_sums=True)
HARD_JOBS = {
    **{f"dropped_by_{way}": Job(steps=second_step(Action("poison", clear=way))) for way in CLEARS[:-1]},
    "regretted_after_one_bare_step": Job(steps=second_step(Action("regret")), loop="bare"),
    "dropped_with_offload": Job(Config(offload=True), steps=second_step(Action("poison", clear="module"))),
    "dropped_after_all_forwards": Job(
        Config(stage=3, micro_batches=2), steps=second_step(Action("drop", clear="hand")), loop="forwards first"
    ),
    "dropped_from_fp32_sums": Job(FP32_SUMS, steps=second_step(Action("drop", clear="module in place"))),
    "cleared_before_every_micro_batch": Job(Config(micro_batches=3), loop="trainer", idle_clear="engine"),
    "probed_under_zero1": Job(Config(stage=1, precision="fp16 dynamic"), steps=second_step(Action("probe"))),
    "second_engine": Job(Config(ranks=2), steps=second_step(Action("rival", clear="module"))),
    "second_engine_unnoticed": Job(model=Model(returns="object"), steps=((Action("rival", clear="hand"),), ())),
    "probed_without_zero": Job(
        Config(stage=0, ranks=2, micro_batches=2), steps=second_step(Action("probe")), loop="forwards first"
    ),
    "frozen_later": Job(Config(stage=1, ranks=2), steps=second_step(Action("freeze"))),
    "failed_in_the_first_pass": Job(Config(ranks=2, bucket=24), steps=((Action("fail", clear="module"),), ())),
    "failed_with_offload": Job(Config(offload=True, bucket=24), steps=second_step(Action("fail", clear="hand"))),
    "failed_after_a_whole_pass": Job(
        Config(stage=1, micro_batches=2), steps=second_step(Action("fail", before=1)), loop="by hand"
    ),
    "second_engine_under_trainer": Job(
        Config(stage=1, micro_batches=2), steps=second_step(Action("rival", before=1)), loop="trainer"
    ),
    "second_engine_between_micro_batches": Job(
        Config(micro_batches=2), steps=((Action("rival", before=1),),), loop="trainer"
    ),
    "second_engine_unnoticed_by_fp32_sums": Job(
        Config(1, precision="fp16", fp32_sums=True), Model(returns="object"), ((Action("rival"),),)
    ),
    **{
        f"failed_with_bf16_optimizer_then_{way or 'nothing'}": Job(
            FP32_SUMS._replace(micro_batches=2), steps=((Action("fail", clear=way, before=1),),)
        )
        for way in ("", "module")
    },
    **{
        f"dropped_by_the_inner_optimizer_at_stage_{stage}": Job(
            Config(stage, precision="bf16", micro_batches=2), steps=((Action("drop", clear="inner optimizer"),),)
        )
        for stage in (0, 1)
    },
    **{f"leaf_{leaf}": Job(Config(stage=3), Model(leaf=leaf)) for leaf in ("dict", "never called")},
    "shared_by_checkpoints_in_bf16": Job(
        FP32_SUMS._replace(immediate=True), Model(checkpoint="reentrant", route="aba")
    ),
    "failed_inside_a_leaf": Job(
        Config(stage=3),
        Model(frozen=("head",), leaf="dict"),
        ((Action("fail", layer="b", clear="inner optimizer"),), ()),
    ),
    "second_engine_unnoticed_with_routes_by_rank": Job(
        Config(ranks=2, bucket=24), Model(returns="object", route_varies="rank"), ((), (), (Action("rival"),)), seed=44
    ),
    "second_engine_with_no_hook_to_end_its_pass": Job(
        Config(stage=1, contiguous=False, micro_batches=3),
        steps=second_step(Action("rival", clear="hand", before=2)),
        loop="by hand",
    ),
    "second_engine_ended_early": Job(
        Config(stage=3, bucket=10), Model(checkpoint="reentrant"), ((Action("rival", clear="hand"),), ())
    ),
    "second_engine_without_zero": Job(Config(stage=0, ranks=2, micro_batches=2), steps=second_step(Action("rival"))),
    "failed_under_zero3": Job(Config(stage=3, ranks=2, bucket=24), steps=second_step(Action("fail"))),
    "failed_and_not_cleared": Job(Config(stage=3), steps=second_step(Action("fail", clear=""))),
    "uneven_tensor_parallel": Job(Config(stage=3, ranks=2, tensor_parallel=True, bucket=24)),
    "slow_rank": Job(
        Config(stage=3, ranks=2, bucket=10, persistent=True),
        Model(route="ab", route_varies="micro-batch"),
        steps=((), (), (), (Action("stall"),)),
        seed=120,  # the last step is the first to leave the order that DeepSpeed has recorded
    ),
    "experts_reduced_twice_in_fp32_sums": Job(FP32_SUMS, Model(spread="experts"), loop="twice"),
    "second_engine_with_small_buckets_and_routes_by_rank": Job(
        Config(stage=2, ranks=2, bucket=10),
        Model(route="abc", route_varies="rank"),
        steps=((Action("rival"),),) * 3,
        seed=3,
    ),
    "edited_gradient_of_an_empty_parameter": Job(
        Config(stage=3, ranks=2), Model(oddity="empty"), steps=second_step(Action("halve"))
    ),
    **{
        f"averaged_weights_swapped_in_at_stage_{config.stage}_{way}": Job(
            config, steps=second_step(Action("swap", swap=way), Action("swap", swap=way, saves=False))
        )
        for config, way in zip((Config(2, 2, precision="bf16"), Config(3, 2), FP32_SUMS, Config(1)), SWAPS)
    },
    "swapped_in_for_a_save_before_any_step": Job(
        Config(3, precision="bf16"), steps=((Action("swap"), Action("noise")), ())
    ),
    "saliency_cleared_by_bf16_optimizer": Job(FP32_SUMS, steps=second_step(Action("saliency", clear="optimizer"))),
    "exported_on_rank_0": Job(Config(ranks=2, precision="bf16"), steps=second_step(Action("swap", alone=True))),
    **{
        f"weight_noise_at_stage_{stage}": Job(Config(stage, precision="bf16"), steps=second_step(Action("noise")))
        for stage in (1, 3)
    },
    "logs_after_each_micro_batch": Job(Config(micro_batches=2), steps=second_step(Action("read"))),
    **{
        f"through_{'a_frozen_reward' if frozen else 'a_critic'}_{own}_{other}": Job(
            Config(micro_batches=own), steps=second_step(Action("critic", accumulation=other, is_frozen=frozen))
        )
        for own, other, frozen in ((4, 4, False), (2, 4, False), (4, 1, False), (4, 4, True))
    },
    "saliency_on_rank_0": Job(Config(ranks=2, micro_batches=2), steps=second_step(Action("saliency"))),
    "two_heads": Job(Config(ranks=2, bucket=24), Model(route="abc", route_varies="micro-batch"), ((),) * 5),
    "two_heads_in_reentrant_checkpoints": Job(
        Config(ranks=2, bucket=24), Model(checkpoint="reentrant", route="abc", route_varies="micro-batch"), ((),) * 5
    ),
    "evaluated_before_training": Job(
        Config(3, 2, precision="bf16", micro_batches=3), steps=((Action("evaluate"),), ())
    ),
    "idle_tower": Job(Config(ranks=2, bucket=24), Model(route="a"), ((),) * 3),
    "experts_resumed_in_fp32": Job(Config(stage=0, ranks=2), Model(spread="experts"), steps=((), (Action("resume"),))),
    "leaf_that_needs_a_gradient_on_some_ranks": Job(
        Config(stage=3, ranks=2),
        Model(frozen=("stem",), leaf="tensor", route_varies="rank"),
        steps=((), (Action("freeze"),), (), ()),
        seed=45,
    ),
    **{
        f"{kind}_at_stage_{config.stage}{'_with_offload' * config.offload}_in_{config.precision}": Job(
            config._replace(ranks=2, micro_batches=2), steps=second_step(Action(kind, clear="module"))
        )
        for kind in ("forget", "regret", "clip")
        for config in (
            Config(1),
            Config(2, precision="fp16"),
            Config(2, offload=True),
            Config(3),
            Config(3, offload=True),
            FP32_SUMS,
        )
    },
    **{
        f"decay_and_routes_by_rank_at_stage_{config.stage}_in_{config.precision}": Job(
            config._replace(ranks=2, decay=0.25), Model(route="ab", route_varies="rank"), ((),) * 3
        )
        for config in (Config(0), Config(0, precision="bf16"), Config(2, offload=True), FP32_SUMS)
    },
    "new_process_group": Job(Config(stage=3, ranks=2), steps=second_step(Action("restart"))),
}
ON_SOME_RELEASES = {
    "two_passes_in_a_row_with_fp32_sums": (
        ">=0.18.3",
        Job(Config(1, ranks=2, precision="fp16", fp32_sums=True, micro_batches=2), loop="forwards first"),
    ),
    "second_engine_fp16": (">=0.18.3", Job(Config(stage=1, precision="fp16"), steps=second_step(Action("rival")))),
    "probed_with_fp32_sums": (
        ">=0.18.3",
        Job(Config(stage=1, precision="fp16", fp32_sums=True), steps=second_step(Action("probe", clear="module"))),
    ),
    "alone_under_autocast": (">=0.17.2", Job(Config(stage=1, contiguous=False, micro_batches=3, autocast="fp16"))),
    "second_engine_after_a_step_that_reduced": (
        ">=0.18.3",
        Job(
            Config(stage=1, precision="fp16", fp32_sums=True),
            Model(returns="object"),
            second_step(Action("rival", clear="hand")),
            loop="direct",
        ),
    ),
    **{
        f"{action.kind}_of_weights_that_autocast_gathers": (
            ">=0.17.2",
            Job(Config(3, 2, persistent=True, clipping=0.03, micro_batches=2, autocast="bf16"), steps=((action,), ())),
        )
        for action in (Action("overwrite"), Action("swap", swap="in place", saves=False))
    },
    "swapped_after_an_evaluation_under_autocast": (
        ">=0.17.2,<0.19",  # with no master copy, the rounded weights that the script was handed stay
        Job(Config(3, 2, clipping=0.03, autocast="bf16"), steps=second_step(Action("evaluate"), Action("swap"))),
    ),
    "tiled_layer_used_twice": (
        ">=0.17.2",
        Job(Config(3, bucket=24), Model(frozen=("b",), route="aba", oddity="tiles"), seed=44),
    ),
    "experts_reduced_after_two_direct_calls": (
        ">=0.18.3",
        Job(FP32_SUMS, Model(spread="experts"), second_step(Action("drop")), loop="direct"),
    ),
    "bare_pass_alone_reaches_an_offloaded_layer": (
        ">=0.18.3",
        Job(
            Config(3, offload=True, bucket=24, micro_batches=2),
            Model(route="abc", route_varies="micro-batch"),
            loop="bare",
            seed=73,
        ),
    ),
    "unhooked_pass_that_needs_no_epilogue": (
        ">=0.18.3",
        Job(FP32_SUMS._replace(ranks=1, immediate=True), Model(returns="object"), loop="direct"),
    ),
    "tiles_larger_than_the_bucket": (">=0.17.2", Job(Config(bucket=10), Model(oddity="tiles"))),
    "sequence_with_fp32_sums": (">=0.17.0", Job(FP32_SUMS._replace(sequence_parallel=True))),
    "sequence_reduced_twice": (">=0.17.0", Job(Config(stage=0, ranks=2, sequence_parallel=True), loop="twice")),
    "optimizer_that_removes_nan": ("<0.19.8", Job(Config(edits_gradients=True), steps=second_step(Action("spoil")))),
    **{
        f"trained_through_the_bare_module_after_{way}": (
            ">=0.18.3",
            Job(Config(stage, ranks=2, micro_batches=2), steps=((Action("drop", clear=way),), ()), loop="bare"),
        )
        for stage, way in ((1, "inner optimizer"), (2, "hand if present"), (3, "module"))
    },
    "compiled_with_buckets_of_several_shapes": (
        ">=0.20.0",
        Job(Config(bucket=24, contiguous=False), Model(width=5, tied=True), ((),), compiled=True),
    ),
    "muon_accumulated_by_hand_in_fp32_sums": (
        ">=0.17.6",
        Job(Config(1, 2, precision="fp16", fp32_sums=True, micro_batches=3, muon=True), loop="by hand"),
    ),
    "muon_step_cleared": (">=0.17.6", Job(Config(1, muon=True), steps=second_step(Action("regret")))),
    "failed_direct_call": (">=0.18.3", Job(steps=second_step(Action("fail")), loop="direct")),
    "bad_batch_with_fp32_sums": (">=0.17.6,<0.18.5", Job(FP32_SUMS, steps=second_step(Action("overflow")))),
}


@pytest.mark.parametrize("name", [*HARD_JOBS, *ON_SOME_RELEASES])
def test_jobs_that_drawing_seldom_reaches(name):
    releases, job = ON_SOME_RELEASES.get(name) or ("", HARD_JOBS[name])
    if not release_is(releases):
        pytest.skip(f"needs deepspeed {releases}")
    _, patched = assert_no_harm(job)
    assert patched == "right"
