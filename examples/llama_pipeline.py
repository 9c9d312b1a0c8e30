"""Fine-tune a Llama with LoRA in a two-stage DeepSpeed pipeline, and check each step's gradients.

    deepspeed --num_gpus 2 --master_addr 127.0.0.1 examples/llama_pipeline.py
    torchrun --nproc_per_node 2 --master_addr 127.0.0.1 examples/llama_pipeline.py

The script never imports ds_gradfix: `"gradfix": true` in CONFIG is all it takes. Set DS_GRADFIX=0 for stock DeepSpeed.
Ranks share GPUs if there are too few. An empty CUDA_VISIBLE_DEVICES keeps them on the CPU.
"""

from __future__ import annotations

import argparse
import copy
import os
import sys
from typing import Any, Callable

import torch

STAGES, MICRO_BATCH, ACCUMULATION, TOLERANCE = 2, 2, 4, 1e-3
CONFIG = {
    "gradfix": True,
    "train_micro_batch_size_per_gpu": MICRO_BATCH,
    "gradient_accumulation_steps": ACCUMULATION,
    "gradient_clipping": 1.0,
    "pipeline": {"activation_checkpoint_interval": 1},
    "steps_per_print": 10**6,
}
TEXTS = [
    "A mask has no gradient.",
    "Each stage passes its activations on, and gets their gradients back.",
    "Rotary tables depend on positions alone.",
    "Padding is ignored.",
    "The first stage and the last share one table of embeddings.",
    "Batches change in length.",
    "Only the adapters and the embeddings are trained here.",
    "One process gives the reference.",
]


def share_gpus(gpus: int) -> None:
    """NCCL refuses two ranks on one GPU only if they claim the same host. Good for a trial, and slow."""
    os.environ.update(
        LOCAL_RANK=str(int(os.environ["LOCAL_RANK"]) % gpus),
        NCCL_HOSTID=f"rank-{os.environ['RANK']}",
        NCCL_NET="Socket",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_P2P_DISABLE="1",
        NCCL_SHM_DISABLE="1",
    )
    os.environ.setdefault("NCCL_DEBUG", "WARN")  # or it does not say why it fails


def start_deepspeed(lazy: bool) -> Any:
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 0)
    if "RANK" not in os.environ or int(os.environ["WORLD_SIZE"]) % STAGES:
        sys.exit(f"Start this script with a launcher, on an even number of ranks.\n{__doc__}")
    gpus = torch.cuda.device_count()
    shares_gpus = 0 < gpus < ranks_here == int(os.environ["WORLD_SIZE"])
    on_gpus = shares_gpus or gpus >= max(ranks_here, 1)
    if shares_gpus:
        share_gpus(gpus)
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpus else "cpu"
    import deepspeed

    if not on_gpus:
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # skips a C++ build
        if deepspeed.get_accelerator().Stream is None:  # checkpointing asks for one
            type(deepspeed.get_accelerator()).Stream = lambda self, **options: None
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        return deepspeed
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    try:
        if lazy:  # DeepSpeed would pass a device_id
            torch.distributed.init_process_group("nccl")
        deepspeed.init_distributed("nccl", auto_mpi_discovery=False)
        torch.distributed.all_reduce(torch.zeros(1, device="cuda"))
    except RuntimeError as error:
        sys.exit(f"Error: NCCL does not run {ranks_here} ranks on {gpus} GPU(s): {error}\n{__doc__}")
    return deepspeed


def load_llama(name: str | None) -> tuple[Any, Callable[[str], list[int]]]:
    """The model, with LoRA adapters and trainable embeddings, and its tokenizer."""
    import peft
    import transformers

    torch.manual_seed(0)
    if name:
        llama = transformers.LlamaForCausalLM.from_pretrained(name).float()
        tokenize = transformers.AutoTokenizer.from_pretrained(name).encode
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=128, tie_word_embeddings=True, **sizes)
        llama, tokenize = transformers.LlamaForCausalLM(config), lambda text: list(text.encode())
    llama.config.use_cache = False
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]), llama)
    llama.model.embed_tokens.requires_grad_(True)
    return llama.train(), tokenize


def micro_batches(tokenize: Callable[[str], list[int]], step: int, replica: int) -> list[Any]:
    """Each is padded to its own longest text."""
    batches = []
    for number in range(ACCUMULATION):
        first = step + replica + number * MICRO_BATCH
        texts = [torch.tensor(tokenize(TEXTS[(first + row) % len(TEXTS)])) for row in range(MICRO_BATCH)]
        labels = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
        batches.append(((labels.clamp(min=0), (labels >= 0).long()), labels))
    return batches


def reference_gradients(plain: Any, llama: Any, batches: list[Any]) -> dict[str, torch.Tensor]:
    """From transformers' own forward pass, in this one process, at the pipeline's present weights."""
    with torch.no_grad():
        for mine, theirs in zip(plain.parameters(), llama.parameters()):
            if mine.requires_grad:
                mine.copy_(theirs)
    plain.zero_grad()
    for (ids, is_token), labels in batches:
        inputs = {"input_ids": ids, "attention_mask": is_token, "labels": labels}
        (plain(**{name: value.to(plain.device) for name, value in inputs.items()}).loss / len(batches)).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), CONFIG["gradient_clipping"])
    return {name: parameter.grad for name, parameter in plain.named_parameters() if parameter.requires_grad}


def share_weights(llama: Any, engine: Any) -> None:
    """Only for the reference: bring this rank's idle copy of the other stage up to date."""
    local = {id(parameter) for parameter in engine.module.parameters()}
    for parameter in filter(lambda parameter: parameter.requires_grad, llama.parameters()):
        holder = torch.tensor(engine.global_rank if id(parameter) in local else -1, device=engine.device)
        torch.distributed.all_reduce(holder, torch.distributed.ReduceOp.MAX)
        torch.distributed.broadcast(parameter.data, int(holder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="such as HuggingFaceTB/SmolLM2-135M-Instruct (default: a small random Llama)")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lazy", action="store_true", help="on GPUs: let NCCL connect at first use")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    options = parser.parse_args()

    deepspeed = start_deepspeed(options.lazy)
    from llama_layers import as_layers, next_token_loss

    llama, tokenize = load_llama(options.model)
    plain = copy.deepcopy(llama)
    module = deepspeed.PipelineModule(as_layers(llama), STAGES, loss_fn=next_token_loss, partition_method="uniform")
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-4 if options.model else 3e-3)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=CONFIG)

    llama, plain = llama.to(engine.device), plain.to(engine.device)
    got: dict[str, torch.Tensor] = {}
    optimizer.register_step_pre_hook(
        lambda *_: got.update({name: p.grad.clone() for name, p in llama.named_parameters() if p.grad is not None})
    )
    names = {id(parameter): name for name, parameter in llama.named_parameters()}
    largest = 0.0
    for step in range(options.steps):
        by_replica = [micro_batches(tokenize, step, replica) for replica in range(engine.dp_world_size)]
        share_weights(llama, engine)
        wanted = reference_gradients(plain, llama, [batch for batches in by_replica for batch in batches])

        loss = engine.train_batch(iter(by_replica[engine.grid.get_data_parallel_id()]))

        pairs = [(got.pop(names[id(parameter)]), wanted[names[id(parameter)]]) for parameter in trainable]
        error = torch.stack([(a - b).norm() / b.norm().clamp(min=1e-12) for a, b in pairs]).max().nan_to_num(torch.inf)
        torch.distributed.all_reduce(error, torch.distributed.ReduceOp.MAX)
        largest = max(largest, float(error))
        if engine.global_rank == 0:
            print(f"step {step}: loss {float(loss):.4f}, largest relative gradient error {float(error):.1e}")
    if engine.global_rank == 0:
        verdict = "match" if largest <= TOLERANCE else "DO NOT match"
        print(f"The gradients {verdict} single-process PyTorch (on {engine.device.type}, tolerance {TOLERANCE:g}).")
    torch.distributed.destroy_process_group()
    return int(largest > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
