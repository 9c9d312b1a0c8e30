"""The patches: a package for each framework, and in it a module for each patch.

A patch module defines `PATCH` and must import without torch or its framework, so that it can be listed anywhere.
Modules whose names start with an underscore are shared code, and may import what they like.
"""

from ..registry import Framework

TORCH = Framework("torch", "torch", f"{__name__}.torch", "2.16.0", log_on_import=False)
DEEPSPEED = Framework("deepspeed", "deepspeed", f"{__name__}.deepspeed", "0.20.3", log_on_import=False)
MEGATRON = Framework("megatron-core", "megatron.core", f"{__name__}.megatron", "0.21.0")
TENSOR_PARALLEL = Framework("tensor_parallel", "tensor_parallel", f"{__name__}.tensor_parallel", "2.0.0")
NEURON = Framework("neuronx-distributed", "neuronx_distributed", f"{__name__}.neuron", "0.18.0")

FRAMEWORKS = (TORCH, DEEPSPEED, MEGATRON, TENSOR_PARALLEL, NEURON)
