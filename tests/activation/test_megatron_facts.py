"""Megatron-LM's arguments, as `doctor` reads them. Needs no framework."""

import pytest

from ds_gradfix.activation import REGISTRY
from ds_gradfix.activation.facts import EITHER
from ds_gradfix.activation.megatron_facts import facts_of_arguments
from ds_gradfix.errors import SettingsError
from ds_gradfix.fixes import MEGATRON


def facts(line):
    return facts_of_arguments(line.split())


def test_a_launcher_and_unknown_arguments_are_ignored():
    line = "--pipeline-model-parallel-size=2 --num-layers-per-virtual-pipeline-stage 1"
    around = f"torchrun --nproc 8 -m -- pretrain_gpt.py -h --lr -1e-4 {line} --tensor 2 --data-path 1 a 2 b"
    assert facts(around) == facts(line)
    assert (facts(line)["pipeline_stages"], facts(line)["interleaved"]) == ({2}, {True})


def test_the_last_of_two_values_counts():
    assert facts("--tensor-model-parallel-size 2 --tensor-model-parallel-size 1")["tensor_parallel"] == {False}


@pytest.mark.parametrize(
    "line",
    [
        "--tensor-model-parallel-size two",
        "--pipeline-model-parallel-size 0",
        "--context-parallel-size $CP",
        "--num-experts",
        "--moe-aux-loss-coeff high",
        "--recompute-granularity some",
    ],
)
def test_a_bad_value_is_named(line):
    with pytest.raises(SettingsError, match=line.split()[0]):
        facts(f"{line} --bf16")


def test_what_the_arguments_do_not_show_is_left_open():
    assert facts("--yaml-cfg job.yaml --overlap-grad-reduce") == {}
    assert "experts" not in facts("--use-checkpoint-args")
    assert facts("--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Et|tL")["interleaved"] == EITHER


@pytest.mark.parametrize("patch", REGISTRY.patches(MEGATRON), ids=lambda patch: patch.id)
def test_each_patch_names_only_facts_that_exist(patch):
    assert {name for needs in patch.configs for name in needs} <= set(facts(""))
