"""Add the last micro-batch to the fp32 sums before they are reduced, not after."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch

_summed: set[Any] = set()  # the optimizers whose sums already hold the running backward pass


def _sum_once(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return None if optimizer in _summed else original(optimizer, *args, **kwargs)


def install(edits: Edits) -> None:
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect, words

    if "BF16_Optimizer" in words(expect(DeepSpeedEngine, "_backward_epilogue")):
        raise NotNeeded("DeepSpeedEngine._backward_epilogue already sums before it reduces")
    expect(DeepSpeedEngine, "_backward_epilogue", uses=["allreduce_gradients", "backward_epilogue"])
    expect(BF16_Optimizer, "backward_epilogue", uses=["update_hp_grads"])

    def sum_first(original: Callable[..., Any], engine: Any) -> Any:
        optimizer = engine.optimizer
        if not isinstance(optimizer, BF16_Optimizer):
            return original(engine)
        optimizer.backward_epilogue()
        _summed.add(optimizer)
        try:
            return original(engine)
        finally:
            _summed.discard(optimizer)

    edits.wrap(DeepSpeedEngine, "_backward_epilogue", sum_first)
    edits.wrap(BF16_Optimizer, "backward_epilogue", _sum_once)


PATCH = Patch(
    id="engine-bf16-reduce-order",
    fault="bf16 with fp32 sums reduces before it adds the last micro-batch, which other ranks then never see",
    affected=">=0.18.3,<0.19.0",
    fixed_in="0.19.0",
    install=install,
    silent=True,
    changes_numbers="with bf16 and fp32 sums, the last micro-batch of each step is averaged over the ranks too",
    upstream=("https://github.com/deepspeedai/DeepSpeed/issues/7985",),
    configs=({"precision": ("bf16",), "fp32_sums": (True,), "zero_stage": (0, 1), "offload": (False,)},),
)
