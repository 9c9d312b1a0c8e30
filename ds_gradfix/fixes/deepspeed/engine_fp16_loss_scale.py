"""Apply the loss scale that the fp16 optimizer wrappers remove at every step."""

from __future__ import annotations

import re
from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch

_SIGN_OF_SCALING = re.compile(r"\w*(fp16|cur_scale|loss_scale)\w*", re.IGNORECASE)


def install(edits: Edits) -> None:
    from deepspeed.runtime.base_optimizer import ZeROOptimizer
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect, words
    from ._fp16_wrappers import WRAPPERS, FP16_UnfusedOptimizer, scale_of
    from ._losses import divided, has_graph

    used = words(DeepSpeedEngine.backward)
    if "_do_optimizer_backward" in used or any(map(_SIGN_OF_SCALING.fullmatch, used)):
        raise NotNeeded("DeepSpeedEngine.backward already attends to the fp16 loss scale")
    if any(issubclass(kind, ZeROOptimizer) or hasattr(kind, "scale_if_loss") for kind in WRAPPERS):
        raise NotNeeded("the fp16 optimizer wrappers scale the loss as the ZeRO optimizers do")
    expect(DeepSpeedEngine, "backward", takes=["loss"], uses=["ZeROOptimizer", "scale_if_loss"])
    expect(FP16_UnfusedOptimizer, "unscale_and_clip_grads", takes=["total_norm"], uses=["cur_scale"])

    def scale_gradient(original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(engine.optimizer, WRAPPERS) and engine.fp16_enabled() and has_graph(loss)):
            return original(engine, loss, *args, **kwargs)
        # Only the gradient is scaled, so the loss that DeepSpeed returns and logs keeps its value.
        root, scale = divided(loss, 1), float(scale_of(engine.optimizer))
        with root.register_hook(lambda grad: grad * scale):
            return original(engine, root, *args, **kwargs).to(loss.dtype)

    def report_true_norm(original: Callable[..., Any], wrapper: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        wrapper._global_grad_norm = total_norm / scale_of(wrapper)
        return original(wrapper, total_norm, *args, **kwargs)

    edits.wrap(DeepSpeedEngine, "backward", scale_gradient)
    edits.wrap(FP16_UnfusedOptimizer, "unscale_and_clip_grads", report_true_norm)


PATCH = Patch(
    id="engine-fp16-loss-scale",
    fault="fp16 without ZeRO divides gradients by a loss scale that was never applied",
    affected=">=0.18.3",
    install=install,
    silent=True,
    changes_numbers="with fp16 and no ZeRO, gradients grow by the loss scale, back to their true size",
    upstream=("https://github.com/deepspeedai/DeepSpeed/pull/8393",),
    configs=({"precision": ("fp16",), "zero_stage": (0,)},),
)
