"""tensor_parallel with distributed=True, beyond the shipped fixtures."""

import copy
import dataclasses
import datetime
import importlib
import inspect
import io
import time

import pytest
import torch
import torch.distributed as dist
from support import assert_proves, assert_right, require
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_gradfix
from ds_gradfix.fixes import TENSOR_PARALLEL
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.tensor_parallel.shards import (
    PATCH_ID,
    MaskedLanguageModel,
    column_then_row,
    gradients,
    mlp,
    shard_of,
    two_passes,
    weighted_sum,
)
from ds_gradfix.verify.ranks import RanksCrashed
from ds_gradfix.verify.trial import STOCK, on_ranks

CONFIGS = {"automatic": lambda: None, "own_rules": column_then_row}
either_config = pytest.mark.parametrize("rules", CONFIGS.values(), ids=CONFIGS)


@pytest.fixture(autouse=True)
def _tensor_parallel():
    pytest.importorskip("pkg_resources", reason="tensor_parallel needs setuptools<81")
    require(TENSOR_PARALLEL)
    torch.manual_seed(0)


def check(run, ranks=2, tolerance=1e-4):
    assert_right(TENSOR_PARALLEL, Fixture("case", PATCH_ID, lambda _: run(), ranks, tolerance))


def refused(text, run, **options):
    with pytest.raises(RanksCrashed, match=text):
        on_ranks(TENSOR_PARALLEL, lambda _: run(), 2, **options)


def config(state_rules, input_rules, output_rules):
    return importlib.import_module("tensor_parallel").Config(state_rules, input_rules, output_rules, {})


def split(dim):
    return importlib.import_module("tensor_parallel.state_actions").Split(dist.get_world_size(), dim)


def language_model(family, **options):
    import transformers

    if family == "bloom":
        return transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=32, hidden_size=16, n_head=2))
    sizes = {"hidden_size": 16, "intermediate_size": 25, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=33, use_cache=False, **sizes, **options))


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("bloom", True)])
def test_language_models(family, tied):
    model, ids = language_model(family, tie_word_embeddings=tied), torch.randint(32, (2, 5))
    assert_proves(TENSOR_PARALLEL, Fixture(family, PATCH_ID, lambda _: gradients(model, ids), tolerance=1e-3))


def test_masked_language_model():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **sizes)).eval()
    nn.init.normal_(model.cls.predictions.bias)
    check(lambda: gradients(model, torch.randint(32, (2, 5))), tolerance=1e-3)


def test_an_aliased_bias_in_threads():
    def run(device):
        import tensor_parallel

        model, ids = MaskedLanguageModel(), torch.arange(6)
        return [("output", tensor_parallel.tensor_parallel(model, ["cpu", "cpu"], distributed=False)(ids), model(ids))]

    assert_proves(TENSOR_PARALLEL, Fixture("threads", "tensor-parallel-tied-bias", run, ranks=1))


@either_config
@pytest.mark.skipif(not hasattr(torch, "compiler"), reason="needs torch 2.1")
def test_compiled(rules):
    def train(model, inputs):
        two_passes(torch.compile(model, backend="aot_eager"), inputs)

    check(lambda: gradients(mlp(), torch.randn(3, 4), rules(), train))


def test_lora_added_before_sharding():
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(language_model("llama"), adapters)
    check(lambda: gradients(model, torch.randint(32, (2, 5))), tolerance=1e-3)


@either_config
@pytest.mark.parametrize("ranks", [1, 3])
def test_other_world_sizes(rules, ranks):
    check(lambda: gradients(mlp(7), torch.randn(3, 4), rules()), ranks)


def test_convolutions_and_a_rank_with_an_empty_shard():
    layers = [nn.Conv2d(2, 4, 2), nn.Conv2d(4, 6, 2, groups=2), nn.ConvTranspose2d(6, 3, 2), nn.Linear(3, 1)]
    check(lambda: gradients(nn.Sequential(*layers), torch.randn(2, 2, 4, 4)))


def test_lengths_that_change_on_one_rank_only():
    def train(model, inputs):
        for length in (4, 3, 4):
            weighted_sum(model(inputs[:length])).backward()

    def run():
        rules = config({}, {"^1$": {0: "split 0"}}, {"^3$": {0: "gather 0"}})
        return gradients(mlp(), torch.randn(4, 4), rules, train)

    check(run)


def test_gather_among_the_input_rules():
    check(lambda: gradients(mlp(7), torch.randn(3, 4), config({r"^1\.": split(0)}, {"^3$": {0: "gather -1"}}, {})))


def test_a_state_rule_that_only_copies():
    def run():
        rules = {r"^0\.": lambda tensor, rank: tensor, **column_then_row().state_rules}
        return gradients(mlp(), torch.randn(3, 4), config(rules, {}, {"^3$": {0: "sum"}}))

    check(run)


def whole_model_recomputed(model, inputs):
    weighted_sum(checkpoint(model, inputs, use_reentrant=True)).backward()


def layers_recomputed(reentrant):
    def alter(model):
        for layer in model:
            layer.forward = lambda x, run=layer.forward: checkpoint(run, x, use_reentrant=reentrant)
        return model

    return alter


def gradient_penalty(model, inputs):
    (slope,) = torch.autograd.grad(weighted_sum(model(inputs)), inputs, create_graph=True)
    slope.square().sum().backward()


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def parameters_replaced(model):
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.detach().clone()))
    return model


def reverted(model):
    ds_gradfix.revert()
    return model


def head_added(model):
    torch.manual_seed(1)
    return model.append(nn.Linear(4, 2))


USES = {
    "whole_model_recomputed": {"train": whole_model_recomputed},
    "layers_recomputed": {"alter": layers_recomputed(True)},
    "layers_recomputed_without_reentry": {"alter": layers_recomputed(False)},
    "gradient_penalty": {"train": gradient_penalty},
    "forward_called_directly": {"train": lambda model, x: two_passes(model.forward, x)},
    "applied_twice_with_a_bypass": {"train": lambda model, x: two_passes(lambda x: model(model(x) + x) + x, x)},
    "copied": {"alter": copy.deepcopy},
    "pickled": {"alter": pickled},
    "parameters_replaced": {"alter": parameters_replaced},
    "plugin_reverted": {"alter": reverted},
    "head_added": {"alter": head_added},
}


@either_config
@pytest.mark.parametrize("use", USES)
def test_ways_to_use_a_shard(rules, use):
    check(lambda: gradients(mlp(), torch.randn(3, 4), rules(), **USES[use]))


@either_config
def test_thawed_after_sharding(rules):
    check(lambda: gradients(mlp().requires_grad_(False), torch.randn(3, 4), rules(), alter=nn.Module.requires_grad_))


def test_layers_called_alone_and_a_weight_penalty():
    def train(model, inputs):
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        (weighted_sum(model[3](model[1](inputs))) + penalty).backward()

    check(lambda: gradients(mlp(), torch.randn(3, 4), train=train))


@dataclasses.dataclass(frozen=True)
class Batch:
    features: dict


class TakesBatch(nn.Sequential):
    def forward(self, *, batch):
        first, second = batch.features["pair"]
        assert first is second
        return super().forward(first.relu_())


def test_nested_inputs_that_the_model_changes_in_place():
    def train(model, inputs):
        weighted_sum(model(batch=Batch({"pair": [2 * inputs] * 2}))).backward()

    check(lambda: gradients(TakesBatch(*mlp()), torch.randn(3, 4), column_then_row(), train))


def test_body_of_a_language_model_called_alone():
    def train(model, inputs):
        assert "labels" in inspect.signature(model.forward).parameters
        weighted_sum(model.model(inputs_embeds=inputs)[0]).backward()

    def run():
        rules = config({"(gate|up)_proj": split(0), "down_proj": split(1)}, {}, {"down_proj$": {0: "sum"}})
        return gradients(model, torch.randn(2, 5, 16), rules, train)

    model = language_model("llama")
    check(run, tolerance=1e-3)


@either_config
def test_ranks_with_different_losses_get_the_gradient_of_their_mean(rules):
    def train(model, inputs):
        sharded = hasattr(model[3], "tp_wrapped_module")
        seeds = [dist.get_rank()] if sharded else [0, 1]
        (sum(weighted_sum(model(inputs), seed) for seed in seeds) / len(seeds)).backward()

    check(lambda: gradients(mlp(), torch.randn(3, 4), rules(), train))


def test_threads_are_left_alone():
    def run(device):
        import tensor_parallel

        model, inputs = mlp(), torch.randn(3, 4)
        threaded = tensor_parallel.tensor_parallel(model, ["cpu", "cpu"], distributed=False, sharded=False)
        return [
            (
                "input",
                *(torch.autograd.grad(weighted_sum(m(inputs.requires_grad_())), inputs)[0] for m in (threaded, model)),
            )
        ]

    assert_proves(TENSOR_PARALLEL, Fixture("threads", "", run, ranks=1))


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad)
        return grad


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (lambda x, rank: SumInBackward.apply(x), "module '1' has a backward of its own"),
        (lambda x, rank: x.detach(), "module '1' cuts the autograd graph"),
    ],
)
def test_actions_with_their_own_idea_of_backward_are_refused(action, text):
    refused(text, lambda: gradients(mlp(), torch.randn(3, 4), column_then_row(**{"^1$": {0: action}})))


def test_a_shard_built_before_the_plugin_was_on_is_refused():
    def run():
        shard = shard_of(mlp(), "cpu")
        ds_gradfix.apply()
        shard(torch.randn(3, 4))

    refused("Turn ds_gradfix on before the model is sharded", run, plugin=STOCK)


def test_an_adapter_added_to_a_split_layer_is_refused():
    def run():
        shard = shard_of(mlp(), "cpu", column_then_row())
        shard[1] = nn.Sequential(shard[1], nn.Linear(4, 4))
        shard(torch.randn(3, 4))

    refused(r"1\.1\.weight was added to a split layer", run)


@pytest.fixture
def _plugin_off_before_the_ranks_start():
    ds_gradfix.revert()
    yield
    ds_gradfix.apply()


@pytest.mark.usefixtures("_plugin_off_before_the_ranks_start")
def test_a_rank_without_the_plugin_is_named():
    def run():
        if dist.get_rank() == 0:
            ds_gradfix.apply()
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.3))
        shard_of(mlp(), "cpu")(torch.randn(3, 4))

    refused("rank 1 did not confirm its patches within 0.3 s", run, plugin=STOCK)


@pytest.mark.usefixtures("_plugin_off_before_the_ranks_start")
def test_a_rank_that_is_slow_to_turn_the_plugin_on_is_waited_for(monkeypatch):
    def run():
        time.sleep(0.5 * dist.get_rank())
        ds_gradfix.apply()
        shard_of(mlp(), "cpu")(torch.randn(3, 4)).sum().backward()
        return True

    monkeypatch.setenv("DS_GRADFIX_TIMEOUT", "0.05")
    assert on_ranks(TENSOR_PARALLEL, lambda device: run(), 2, STOCK) == [True, True]


def test_a_rank_that_is_slow_to_load_its_model_is_waited_for(monkeypatch):
    def run():
        dist.barrier()
        time.sleep(dist.get_rank())
        return gradients(mlp(), torch.randn(3, 4))

    monkeypatch.setenv("DS_GRADFIX_TIMEOUT", "0.3")
    check(run)


@pytest.mark.usefixtures("_plugin_off_before_the_ranks_start")
def test_ranks_may_take_turns_to_build_their_shards():
    def run():
        ds_gradfix.apply()
        for turn in range(2):
            if dist.get_rank() == turn:
                shard = shard_of(mlp(), "cpu")
            dist.barrier()
        shard(torch.randn(3, 4)).sum().backward()
        return True

    assert on_ranks(TENSOR_PARALLEL, lambda device: run(), 2, STOCK) == [True, True]
