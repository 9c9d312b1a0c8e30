"""The founding report of the backward-hook patch: a compiled Llama returns logits that get no gradient."""

import pytest
import torch
from support import assert_proves, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed.output_hooks import ACCUMULATION, one_step


def test_compiled_llama():
    require(DEEPSPEED)
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")

    def train(device):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = llama.LlamaForCausalLM(llama.LlamaConfig(vocab_size=32, use_cache=False, **sizes))
        ids = torch.randint(32, (ACCUMULATION, 2, 6))
        return one_step(model, lambda net, n: net(input_ids=ids[n], labels=ids[n]).loss, compiled=True)

    assert_proves(DEEPSPEED, Fixture("compiled_llama", "engine-hook-none", train, ranks=1, tolerance=1e-3))
