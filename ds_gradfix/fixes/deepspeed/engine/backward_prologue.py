"""Make `engine.backward(loss)` prepare the optimizer exactly once, however many output hooks fire."""

from __future__ import annotations

from ....registry import NotNeeded, Patch
from ....views.engine import Engine
from ....views.wrappers import wrapper_of
from ..passes import events, expect_prologue
from . import seams


def _probe() -> None:
    if "_backward_prologue" in seams.BACKWARD.words():
        raise NotNeeded("DeepSpeedEngine.backward runs the prologue itself")
    seams.BACKWARD.expect(takes=["loss"], uses=["_running_engine_backward", "_backward_epilogue"])
    expect_prologue()


def _prologue_accepts(engine: Engine) -> bool:
    """Some prologues assert that amp and eigenvalue are off, so those work only while the prologue never runs."""
    rejects = seams.PROLOGUE.used("amp_enabled") and seams.PROLOGUE.used("eigenvalue_enabled")
    return not (rejects and (engine.amp_enabled() or engine.eigenvalue_enabled()))


def _report(engine: Engine, count: int) -> None:
    needs_prologue = wrapper_of(engine.optimizer).wipes_grad
    settings = vars(engine.optimizer) if engine.zero_optimization_stage() in (1, 2) else {}
    # From 0.20.2 the host's sums are right even if every pass is taken for the last.
    sums_on_host = settings.get("cpu_offload") and "_offload_partition_only_param_ids" not in settings
    misses_boundary = sums_on_host and engine._is_gradient_accumulation_boundary is None  # else the script has set it
    if count == 0 and (needs_prologue or misses_boundary) and engine.gradient_accumulation_steps() > 1:
        PATCH.changed_results("micro-batches were lost or counted again; now each counts once")
    else:
        PATCH.acted()


PATCH = Patch(
    id="engine-backward-prologue",
    fault="the optimizer is not prepared for a backward pass that meets no output hook, and twice if it meets two",
    affected=">=0.18.3",
    silent=True,
    configs=({"precision": ("bf16",), "fp32_sums": (True,)}, {"offload": (True,), "zero_stage": (1, 2)}),
    only_if="the model returns a dataclass or is called as engine.module, or one loss spans several forward passes",
    probe=_probe,
    listeners=(events.prologues_miscounted.calls(_report, concerns=_prologue_accepts),),
)
