"""What a deep step costs over a plain one, and how near a right model comes to the tolerance.

The architectures are those of transformers, with random weights, on one rank. A name with a slash is a pretrained
causal model. Activation memory is the most that tensors hold during a micro-batch, beyond what they hold after it.
"""

import argparse
import functools
import statistics
import time

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import ds_gradfix
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import start_engine
from ds_gradfix.verify.trial import on_ranks

WORDS, ROWS = 2000, 4
ARCHITECTURES = {  # and the kind of their head
    **dict.fromkeys(("llama", "gpt2", "gpt_neox", "bloom", "falcon", "opt", "gemma2", "qwen3", "phi3"), "CausalLM"),
    **dict.fromkeys(("mixtral", "qwen2_moe"), "CausalLM"),
    **dict.fromkeys(("bert", "deberta-v2"), "MaskedLM"),
    **dict.fromkeys(("t5", "bart"), "Seq2SeqLM"),
    **dict.fromkeys(("vit", "convnext"), "ImageClassification"),
}
PRECISIONS = {"fp32": {}, "bf16": {"bf16": {"enabled": True}}, "fp16": {"fp16": {"enabled": True, "loss_scale": 256}}}


def config_of(name, width, layers):
    sizes = {
        ("hidden_size", "d_model"): width,
        ("intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"): 3 * width,
        ("moe_intermediate_size", "shared_expert_intermediate_size", "word_embed_proj_dim"): width,
        ("num_hidden_layers", "num_decoder_layers", "decoder_layers"): layers,
        ("num_attention_heads", "num_key_value_heads", "decoder_attention_heads", "num_experts"): 4,
        ("head_dim", "d_kv"): width // 4,
        ("vocab_size",): WORDS,
        ("pad_token_id", "bos_token_id", "eos_token_id"): 1,
        ("image_size",): 64,
    }
    default = transformers.AutoConfig.for_model(name)
    known = {*vars(default), *default.attribute_map}
    options = {key: value for keys, value in sizes.items() for key in keys if key in known}
    return transformers.AutoConfig.for_model(name, **options, use_cache=False, decoder_start_token_id=1)


def model_of(name, options):
    if "/" in name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    else:
        kind = getattr(transformers, f"AutoModelFor{ARCHITECTURES[name]}")
        model = kind.from_config(config_of(name, options.width, options.layers))
    if options.checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": options.checkpoint == "reentrant"})
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    return model.train()


def batch_for(name, engine, length):
    if ARCHITECTURES.get(name) == "ImageClassification":
        dtype = next(engine.parameters()).dtype
        return {"pixel_values": torch.randn(2 * ROWS, 3, 64, 64, dtype=dtype), "labels": torch.randint(2, (2 * ROWS,))}
    ids = torch.randint(WORDS, (ROWS, length))
    return {"input_ids": ids, "labels": ids}


def activation_bytes(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = (each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]")
    held = peak = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak - max(held, 0)


def measured(name, precision, options, device):
    torch.manual_seed(0)
    config = {**PRECISIONS[precision], "zero_optimization": {"stage": options.stage}}
    engine = start_engine(model_of(name, options), config, functools.partial(torch.optim.SGD, lr=1e-5))

    def micro_batch():
        engine.backward(engine(**batch_for(name, engine, options.length)).loss)

    def step(is_deep, meter):
        check = is_deep and ds_gradfix.check(engine, steps=1, deep=True)
        start, figure = time.perf_counter(), meter(micro_batch)
        engine.step()
        if check:
            checks.append(check)
        return figure or time.perf_counter() - start

    checks = []
    step(False, lambda action: action())
    ratios = [step(True, lambda action: action()) / step(False, lambda action: action()) for _ in range(options.rounds)]
    memory = step(True, activation_bytes) / step(False, activation_bytes)
    doubts = [str(each) for each in checks if each.verdict != "match" or "the backward of" in str(each)]
    errors = [each.report.depth.error for each in checks if each.report.depth]
    return statistics.median(ratios), memory, max(errors, default=0), doubts[:1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["fp32", "bf16"])
    parser.add_argument("--checkpoint", choices=("reentrant", "not-reentrant"))
    parser.add_argument("--lora", action="store_true")
    for flag, default in (("width", 256), ("layers", 4), ("length", 128), ("stage", 0), ("rounds", 3)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    print("| Model | Precision | Time | Activation memory | Largest error of the slope |\n|---|---|---|---|---|")
    for name in options.names:
        for precision in options.precision:
            work = functools.partial(measured, name, precision, options)
            ((seconds, memory, error, doubts),) = on_ranks(DEEPSPEED, work, 1, limit=1800)
            print(f"| {name} | {precision} | {seconds:.1f} | {memory:.1f} | {error:.1g} |", *doubts, flush=True)


if __name__ == "__main__":
    main()
