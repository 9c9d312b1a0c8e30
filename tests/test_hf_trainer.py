"""Hugging Face's real Trainer, with only `"gradfix": true` added to its DeepSpeed config, against plain PyTorch."""

import copy
import functools

import pytest
import torch
from support import require, state_of

from ds_gradfix import State
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.trial import STOCK, run_fixture

RANKS, MICRO_BATCH, ACCUMULATION, STEPS, RATE = 2, 2, 4, 3, 0.1


def train(offload, flag, folder, device):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))
    start, plain = copy.deepcopy(model), copy.deepcopy(model)
    # Each epoch is one step over all the data, so the order in which the Trainer deals it out does not matter.
    tokens = torch.randint(32, (RANKS * MICRO_BATCH * ACCUMULATION, 6))
    optimizer = torch.optim.SGD(plain.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        plain(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    offloading = {"offload_optimizer": {"device": "cpu"}} if offload else {}
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **offloading},
        "zero_force_ds_cpu_optimizer": False,
        **({"gradfix": True} if flag else {}),
    }
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        deepspeed=config,
        use_cpu=True,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        save_strategy="no",
        report_to=[],
    )
    data = [{"input_ids": ids, "labels": ids} for ids in tokens]
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=data)
    trainer.train()
    engine = trainer.model_wrapped
    assert (engine.zero_optimization_stage(), engine.dp_world_size, engine.global_steps) == (2, RANKS, STEPS)
    assert engine.optimizer.cpu_offload == offload
    triples = zip(start.named_parameters(), model.parameters(), plain.parameters())
    return [(name, first - got, first - wanted) for (name, first), got, wanted in triples]


@pytest.mark.parametrize(("offload", "fault"), [(False, "zero-accumulation"), (True, "zero-offload-accumulation")])
def test_the_flag_alone_makes_the_trainer_right(offload, fault, tmp_path):
    require(DEEPSPEED)
    for module in ("accelerate", "transformers.trainer", "transformers.models.llama.modeling_llama"):
        pytest.importorskip(module)

    def verdict(flag):
        fixture = Fixture("trainer", "", functools.partial(train, offload, flag, tmp_path), RANKS, tolerance=1e-3)
        return run_fixture(DEEPSPEED, fixture, STOCK)  # the ranks start with every patch off

    flagged, stock = verdict(True), verdict(False)
    assert flagged.right, f"{flagged}\n{flagged.output}"
    print(f"with the flag: {flagged.error:.1e}; without: {stock}")
    if state_of(fault).state is not State.NOT_NEEDED:
        assert stock.result == "wrong"
    elif stock.right:
        assert flagged.digests == stock.digests
