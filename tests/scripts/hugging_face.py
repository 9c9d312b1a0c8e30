"""A Hugging Face Trainer script that knows nothing of the plugin: ZeRO-2 with offload, and accumulation 4.

Its last argument is the number of steps. It saves in each of them, and removes all but the last two checkpoints.
"""

import sys

import deepspeed  # noqa: F401
import torch
import transformers

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # stand-in: on the CPU it would compile C++
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))
buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
arguments = transformers.TrainingArguments(
    output_dir="out",
    deepspeed={
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, **buckets},
        "zero_force_ds_cpu_optimizer": False,
    },
    use_cpu=True,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    optim="adamw_torch",
    max_steps=int(sys.argv[-1]),
    save_steps=1,
    save_total_limit=2,
    report_to=[],
)
tokens = torch.randint(32, (256, 6), generator=torch.Generator().manual_seed(0))
trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens])
trainer.train()
trainer.save_model()
trainer.save_state()
