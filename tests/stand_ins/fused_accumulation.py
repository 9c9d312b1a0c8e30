"""A stand-in for Apex's kernel that adds a weight's gradient straight to `main_grad`."""

from types import SimpleNamespace


def stand_in_for_fused_accumulation():
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs, gradient, main_grad):
        main_grad += gradient.t() @ inputs

    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
