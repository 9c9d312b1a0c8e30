"""A stand-in for the CUDA kernel of DeepSpeed's FusedAdam, in every interpreter that has this folder on its path."""

from types import SimpleNamespace

import wrapt


def adam(chunk, overflow, tensors, rate, beta1, beta2, eps, step, is_decoupled, corrects_bias, decay):
    mean_correction, square_correction = (1 - beta**step if corrects_bias else 1 for beta in (beta1, beta2))
    for gradient, weight, mean, square in zip(*tensors):
        if is_decoupled:
            weight.mul_(1 - rate * decay)
        else:
            gradient = gradient + decay * weight
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        weight.addcdiv_(mean, (square / square_correction).sqrt() + eps, value=-rate / mean_correction)


@wrapt.when_imported("deepspeed.ops.adam.fused_adam")
def replace_the_kernel(module):
    module.FusedAdamBuilder = lambda: SimpleNamespace(load=lambda: SimpleNamespace(multi_tensor_adam=adam))
