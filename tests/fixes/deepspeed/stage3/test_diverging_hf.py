"""Hugging Face's real Trainer on a tiny LLaVA under ZeRO-3, with images on one rank only, against one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support import require

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixture import Fixture
from ds_gradfix.verify.fixtures.deepspeed.diverging_ranks import PATCH_ID
from ds_gradfix.verify.trial import STOCK, run_fixture

RANKS, ACCUMULATION, STEPS, RATE = 2, 2, 3, 0.1
IMAGE_TOKEN, PATCHES, LENGTH = 31, 4, 8


def llava(transformers):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=32, initializer_range=0.3, **sizes),
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def batch(rank, number):
    """Every batch has equally many labels, so the mean over tokens is the mean over batches."""
    chance = torch.Generator().manual_seed(10 * number + rank)
    tokens = torch.randint(3, IMAGE_TOKEN, (1, LENGTH), generator=chance)
    labels, images = tokens.masked_fill(torch.arange(LENGTH) < PATCHES, -100), {}
    if rank == 0:
        tokens[:, :PATCHES], images = IMAGE_TOKEN, {"pixel_values": torch.randn(1, 3, 8, 8, generator=chance)}
    return {"input_ids": tokens, "labels": labels, **images}


def sample(model, step, synced):
    """On rank 0 from an image, and to another length on each rank."""
    rank = dist.get_rank()
    prompt = {name: value for name, value in batch(rank, 0).items() if name != "labels"}
    length = 1 + (step + 2 * rank) % 4
    torch.manual_seed(step)
    options = {"min_new_tokens": length, "max_new_tokens": length, "suppress_tokens": [IMAGE_TOKEN], "do_sample": True}
    return model.generate(**prompt, **options, synced_gpus=synced).float()


def train(folder, device):
    import transformers

    torch.manual_seed(0)
    model = llava(transformers)
    start, plain = copy.deepcopy(model), copy.deepcopy(model)
    optimizer, wanted, got = torch.optim.SGD(plain.parameters(), lr=RATE), [], []
    for step in range(STEPS):
        optimizer.zero_grad()
        for rank in range(RANKS):
            for number in range(ACCUMULATION):
                (plain(**batch(rank, number)).loss / RANKS / ACCUMULATION).backward()
        optimizer.step()
        wanted.append(sample(plain, step, synced=False))

    class Samples(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            got.append(sample(model, len(got), synced=None if len(got) == 1 else False))  # None is ZeRO-3's default

    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 2000,
            "stage3_prefetch_bucket_size": 1000,
            "stage3_param_persistence_threshold": 16,
        },
        "gradfix": {"enable": [PATCH_ID]},
    }
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        deepspeed=config,
        use_cpu=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=STEPS,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        save_strategy="no",
        report_to=[],
    )
    data = [batch(rank, number) for number in range(ACCUMULATION) for rank in range(RANKS)]
    trainer = transformers.Trainer(model, arguments, lambda rows: rows[0], data, callbacks=[Samples()])
    saw_images = []
    model.model.vision_tower.register_forward_pre_hook(lambda *_: saw_images.append(True))
    trainer.train()
    engine = trainer.model_wrapped
    assert (engine.zero_optimization_stage(), engine.dp_world_size, engine.global_steps) == (3, RANKS, STEPS)
    assert bool(saw_images) == (dist.get_rank() == 0)

    import deepspeed

    with deepspeed.zero.GatheredParameters(model.parameters()):
        triples = zip(start.named_parameters(), model.parameters(), plain.parameters())
        # A bias of the keys has no gradient but for rounding.
        rows = [(name, old - new, old - right) for (name, old), new, right in triples if "k_proj.bias" not in name]
    assert all(torch.equal(*pair) for pair in zip(got, wanted)) and len(got) == STEPS
    return rows


def test_the_flag_alone_lets_it_train_and_sample(tmp_path):
    require(DEEPSPEED)
    models = (f"transformers.models.{name}.modeling_{name}" for name in ("llava", "clip", "llama"))
    for module in ("accelerate", "transformers.trainer", *models):
        pytest.importorskip(module)
    fixture = Fixture("llava", "", functools.partial(train, tmp_path), RANKS, tolerance=1e-3)
    result = run_fixture(DEEPSPEED, fixture, STOCK)  # the ranks start with every patch off
    assert result.right, f"{result}\n{result.output}"
    print(f"largest error: {result.error:.1e}")
