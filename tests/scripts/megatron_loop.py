"""A Megatron-Core job that writes its dataset's index after it has built its optimizer, as Megatron-LM does.

With the argument `rechain` it steps a new chain of the optimizers, as Megatron-LM does for Muon.
"""

import sys

import numpy
import torch
from megatron.core import distributed, optimizer, parallel_state
from megatron.core.transformer.transformer_config import TransformerConfig

from ds_gradfix.verify.fixtures.megatron import prepare

prepare(torch.device("cpu"))  # stand-in: points Megatron-Core's CUDA calls at the CPU
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel()
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
net.config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
model = distributed.DistributedDataParallel(net.config, distributed.DistributedDataParallelConfig(), net)
stepped = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=0.01, clip_grad=0.0), [model])
if "rechain" in sys.argv:
    stepped = optimizer.ChainedOptimizer(list(stepped.chained_optimizers))
numpy.save("GPTDataset-train-document_index.npy", numpy.arange(8))
for _ in range(1000):
    model.zero_grad_buffer()
    stepped.zero_grad()
    model(torch.randn(3, 4)).square().mean().backward()
    model.finish_grad_sync()
    stepped.step()
