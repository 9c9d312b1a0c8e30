"""Make `engine.backward(loss)` prepare the optimizer exactly once, however many output hooks fire."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine
from ....views.optimizers import as_bf16_optimizer
from . import seams
from .losses import has_graph
from .prologue import SINGLE_PROLOGUE, after_one_prologue, prologues_on_stock


def _probe() -> None:
    if "_backward_prologue" in seams.BACKWARD.words():
        raise NotNeeded("DeepSpeedEngine.backward runs the prologue itself")
    seams.BACKWARD.expect(takes=["loss"], uses=["_running_engine_backward", "_backward_epilogue"])


def _prologue_accepts(engine: Engine) -> bool:
    """It rejects these features, so they work only while no hook reaches it."""
    rejects = seams.PROLOGUE.used("amp_enabled") and seams.PROLOGUE.used("eigenvalue_enabled")
    return not (rejects and (engine.amp_enabled() or engine.eigenvalue_enabled()))


def _prologue_first(original: Original, engine: Engine, loss: Any, *args: Any, **kwargs: Any) -> Any:
    if not has_graph(loss) or loss.numel() != 1:
        return original(engine, loss, *args, **kwargs)
    engine._running_engine_backward = True
    try:
        result = after_one_prologue(engine, original, engine, loss, *args, **kwargs)
    except BaseException:
        engine._running_engine_backward = False
        raise
    if (count := prologues_on_stock(engine)) != 1:
        _report(engine, count)
    return result


def _report(engine: Engine, count: int) -> None:
    sums_in_fp32 = as_bf16_optimizer(engine.optimizer) is not None
    settings = vars(engine.optimizer) if engine.zero_optimization_stage() in (1, 2) else {}
    # From 0.20.2 the host's sums are right even if every pass is taken for the last.
    sums_on_host = settings.get("cpu_offload") and "_offload_partition_only_param_ids" not in settings
    misses_boundary = sums_on_host and engine._is_gradient_accumulation_boundary is None  # else the script has set it
    if count == 0 and (sums_in_fp32 or misses_boundary) and engine.gradient_accumulation_steps() > 1:
        PATCH.changed_results("micro-batches were lost or counted again; now each counts once")
    else:
        PATCH.acted()


PATCH = Patch(
    id="engine-backward-prologue",
    fault="the optimizer is not prepared for a backward pass that meets no output hook, and twice if it meets two",
    affected=">=0.18.3",
    silent=True,
    changes_numbers="with bf16 and grad_accum_dtype, each micro-batch counts once even if no output has a hook",
    configs=({"precision": ("bf16",), "fp32_sums": (True,)}, {"offload": (True,), "zero_stage": (1, 2)}),
    only_if="the model returns a dataclass or is called as engine.module, or one loss spans several forward passes",
    probe=_probe,
    handlers=(Handler(seams.BACKWARD, _prologue_first, concerns=_prologue_accepts),),
    shares=(SINGLE_PROLOGUE,),
)
