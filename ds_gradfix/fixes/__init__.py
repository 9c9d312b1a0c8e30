"""The patches: a package for each framework, and under it a module or a package for each patch.

Everything here must import without torch or a framework, so that the patches can be listed anywhere. The exception is
the modules inside a patch's own package, which are loaded when the patch is needed.
"""

from ..registry import Framework

TORCH = Framework("torch", "torch", f"{__name__}.torch", "2.16.0", oldest_tested="2.0.1")
# Its use shows in a parsed config.
DEEPSPEED = Framework("deepspeed", "deepspeed", f"{__name__}.deepspeed", "0.20.4", oldest_tested="0.14.4")
MEGATRON = Framework(
    "megatron-core",
    "megatron.core",
    f"{__name__}.megatron",
    "0.21.0",
    entry_points=(
        "megatron.core.parallel_state:initialize_model_parallel",
        "megatron.core.model_parallel_config:ModelParallelConfig.__post_init__",
    ),
    oldest_tested="0.9.0",
)
TENSOR_PARALLEL = Framework(
    "tensor_parallel",
    "tensor_parallel",
    f"{__name__}.tensor_parallel",
    "2.0.0",
    entry_points=("tensor_parallel.wrapper:TensorParallelWrapper.__init__",),
    oldest_tested="2.0.0",
)
NEURON = Framework(
    "neuronx-distributed",
    "neuronx_distributed",
    f"{__name__}.neuron",
    "0.18.0",
    entry_points=("neuronx_distributed.pipeline.model:NxDPPModel.__init__",),
)

LIGHTNING, PYTORCH_LIGHTNING = (  # one code base, published under two names
    Framework(
        name,
        module,
        f"{__name__}.trainers.{name.replace('-', '_')}",
        "2.6.6",
        # The config flag is read too late for anything earlier.
        entry_points=(f"{module}.strategies.deepspeed:DeepSpeedStrategy.optimizer_step",),
        oldest_tested="2.1.4",
    )
    for name, module in (("lightning", "lightning.pytorch"), ("pytorch-lightning", "pytorch_lightning"))
)
# These two act only under DeepSpeed, whose start-up line speaks for them.
ACCELERATE = Framework("accelerate", "accelerate", f"{__name__}.trainers.accelerate", "1.16.0")
TRANSFORMERS = Framework("transformers", "transformers.trainer", f"{__name__}.trainers.transformers", "5.27.1")

TRAINERS = (LIGHTNING, PYTORCH_LIGHTNING, ACCELERATE, TRANSFORMERS)
FRAMEWORKS = (TORCH, DEEPSPEED, MEGATRON, TENSOR_PARALLEL, NEURON, *TRAINERS)
