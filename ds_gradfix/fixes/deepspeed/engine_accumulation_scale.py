"""Make `engine.backward(loss)` divide every gradient by the accumulation steps exactly once."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect, words
    from ._losses import divided, has_graph
    from ._output_graph import reach_of
    from ._output_hooks import MUTABLE_HOOKS, Division

    if "is_current_graph_registered" in words(expect(DeepSpeedEngine, "_backward_prologue_per_tensor")):
        raise NotNeeded("DeepSpeedEngine.backward already divides the loss, and turns the output hooks off")
    expect(DeepSpeedEngine, "backward", takes=["loss", "retain_graph", "scale_wrt_gas"], uses=["gas_scaled_loss"])

    def divide_once(
        original: Callable[..., Any], engine: Any, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Any:
        steps = engine.gradient_accumulation_steps()
        if steps == 1 or not has_graph(loss):
            return original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)
        root = loss
        if scale_wrt_gas:
            reach = reach_of([loss])
            if not reach.leaves and reach.hooks_should_divide():
                with Division((engine,), steps, reach.hooks):
                    return original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=True)
            root = divided(loss, steps)
        try:
            with Division((engine,), steps):
                return original(engine, root, retain_graph=retain_graph, scale_wrt_gas=False).to(loss.dtype)
        finally:
            engine._scale_wrt_gas = scale_wrt_gas  # it also decides whether the hooks divide in other engines' passes

    MUTABLE_HOOKS.join(edits)
    edits.wrap(DeepSpeedEngine, "backward", divide_once)


PATCH = Patch(
    id="engine-accumulation-scale",
    fault="engine.backward divides gradients by the accumulation steps twice or never, depending on the model's output",
    affected=">=0.18.3,<0.19.6",
    fixed_in="0.19.6",
    install=install,
    silent=True,
    changes_numbers="gradients that were divided by the accumulation steps twice, or not at all, are divided once",
    upstream=(
        "https://github.com/deepspeedai/DeepSpeed/issues/8245",
        "https://github.com/deepspeedai/DeepSpeed/issues/7724",
    ),
    configs=({"accumulation": (True,)},),
    only_if=(
        "the model returns a loss with its logits or a dataclass, part of the loss bypasses the engine's outputs, "
        "or on 0.18.3 the script passes scale_wrt_gas=False, as Hugging Face's Trainer does"
    ),
)
