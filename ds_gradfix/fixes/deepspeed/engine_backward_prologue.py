"""Make `engine.backward(loss)` prepare the optimizer exactly once, however many output hooks fire."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch


def install(edits: Edits) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ...registry.shape import expect, words
    from ._losses import has_graph
    from ._prologue import SINGLE_PROLOGUE, after_one_prologue

    if "_backward_prologue" in words(DeepSpeedEngine.backward):
        raise NotNeeded("DeepSpeedEngine.backward runs the prologue itself")
    expect(DeepSpeedEngine, "backward", takes=["loss"], uses=["_running_engine_backward", "_backward_epilogue"])
    # The prologue rejects these features, so they work only while no hook reaches it.
    has_amp_and_eigenvalues = {"amp_enabled", "eigenvalue_enabled"} <= words(DeepSpeedEngine._backward_prologue)

    def prologue_first(original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        rejected = has_amp_and_eigenvalues and (engine.amp_enabled() or engine.eigenvalue_enabled())
        if rejected or not has_graph(loss) or loss.numel() != 1:
            return original(engine, loss, *args, **kwargs)
        engine._running_engine_backward = True
        try:
            return after_one_prologue(engine, original, engine, loss, *args, **kwargs)
        except BaseException:
            engine._running_engine_backward = False
            raise

    SINGLE_PROLOGUE.join(edits)
    edits.wrap(DeepSpeedEngine, "backward", prologue_first)


PATCH = Patch(
    id="engine-backward-prologue",
    fault="the optimizer is not prepared for a backward pass that meets no output hook, and twice if it meets two",
    affected=">=0.18.3",
    install=install,
    silent=True,
    changes_numbers="with bf16 and fp32 sums, each micro-batch counts once even if the model's output has no hook",
    configs=({"precision": ("bf16",), "fp32_sums": (True,)}, {"offload": (True,), "zero_stage": (1, 2)}),
    only_if="the model returns a dataclass or is called as engine.module, or one loss spans several forward passes",
)
