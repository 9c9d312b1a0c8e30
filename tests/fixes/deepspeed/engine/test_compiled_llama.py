"""The founding report of the backward-hook patch: a compiled Llama returns logits that get no gradient."""

import copy

import pytest
import torch
from support import assert_proves, require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import RATE, start_engine

pytestmark = pytest.mark.slow


def test_compiled_llama():
    require(DEEPSPEED)
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")

    def train(device):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = llama.LlamaForCausalLM(llama.LlamaConfig(vocab_size=32, use_cache=False, **sizes))
        plain, batches = copy.deepcopy(model), torch.randint(32, (2, 2, 6))
        engine = start_engine(torch.compile(model, backend="aot_eager"), {"gradient_accumulation_steps": len(batches)})
        for ids in batches:
            (plain(input_ids=ids, labels=ids).loss / len(batches)).backward()
            engine.backward(engine(input_ids=ids, labels=ids).loss)
            engine.step()
        pairs = zip(plain.named_parameters(), model.parameters())
        return [(name, (start - end) / RATE, start.grad) for (name, start), end in pairs]

    assert_proves(DEEPSPEED, Fixture("compiled_llama", "engine-hook-none", train, ranks=1, tolerance=1e-3))
