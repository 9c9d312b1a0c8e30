"""Make a direct `loss.backward()` give the gradients that `engine.backward(loss)` should.

`passes.direct` runs a pass that reaches the engine's outputs. What the other passes leave is judged here, once the
script goes on without clearing it.
"""

from __future__ import annotations

from typing import Any

from ....errors import GradfixError
from ....registry import Handler, Original, Patch
from ....views.engine import Engine, gradient_versions, is_enabled
from ....views.wrappers import wrapper_of
from ..norms.seams import STAGE3_SET_GRADIENT, STAGE3_SET_LOCAL_GRADIENT
from ..passes import OUTPUT_HOOKS, events, expect_prologue
from ..passes.events import Next
from ..passes.graph import Reach
from ..passes.prologue import as_engine_backward
from ..passes.record import OF_OPTIMIZER, Left, Pass, passes_of
from ..passes.weight import report_miscount
from . import seams

_NOT_REDUCED = "a backward pass that met none of the engine's outputs was not reduced"


def _probe() -> None:
    seams.DIVIDE_AT_OUTPUT.expect(uses=["gradient_accumulation_steps"])
    seams.PROLOGUE.expect(uses=["_support_torch_style_backward"])
    seams.POST_HOOK.expect(uses=["_running_engine_backward", "_backward_epilogue"])
    seams.SCALE.expect(lacks=["gradient_accumulation_steps"])
    expect_prologue()


def _report(engine: Engine, ended: Pass, reach: Reach) -> None:
    needs_epilogue = engine.seq_dp_world_size > 1 or not wrapper_of(engine.optimizer).sums_at_once()
    if needs_epilogue and not any(mark.engine is engine for mark in reach.hooks):
        PATCH.changed_results(_NOT_REDUCED)
    elif ended.division is not None and not ended.division.steps:
        PATCH.changed_results("a pass through several engines divided one's gradients by another's accumulation steps")
    elif ended.division is not None and ended.division.steps > 1 and (ended.divided_by > 1 or not reach.leaves):
        report_miscount(PATCH, reach, ended.division)


def _judge(engine: Engine, following: Next) -> None:
    step = passes_of(engine).step
    if step.has_unaided_pass:
        step.has_unaided_pass = False
        _refuse_unaided_pass(engine, will_reduce=following is not Next.STEP)
    bare = None if following is Next.REDUCTION else step.take(Left.BARE)
    if bare is None or bare.clears.clears_among(engine.module.parameters).certain:
        return
    if following is Next.STEP:
        _train_on(engine, bare.ended)
    elif wrapper_of(engine.optimizer).wipes_grad:  # other wrappers add to `.grad`, as PyTorch does
        raise _refusal("and the next pass would wipe its gradients")


def _refuse_unaided_pass(engine: Engine, will_reduce: bool) -> None:
    """Without ZeRO, a direct pass is ordinary PyTorch, and is right if it needs nothing from the engine."""
    has_scaler = is_enabled(engine, "amp_enabled", False) or vars(engine).get("torch_autocast_z0_gradscaler")
    needs = {
        "divided by the accumulation steps": engine.gradient_accumulation_steps() > 1,
        "given the loss scale": engine.fp16_enabled() or has_scaler,
        "averaged over the ranks": engine.seq_dp_world_size > 1 and not will_reduce,
    }
    missing = [what for what, is_needed in needs.items() if is_needed]
    if missing and any(param.grad is not None and param.grad.any() for param in engine.module.parameters()):
        PATCH.acted()
        raise GradfixError(
            "Direct calls to tensor.backward() are not supported without ZeRO: the gradients of one were not "
            f"{' or '.join(missing)}. Please use engine.backward(loss), or clear them before you go on."
        )


def _train_on(engine: Engine, bare: Pass) -> None:
    """`step` has found the gradients of a pass that bypassed the engine, so the script means to train on them."""
    passes, wrapper = passes_of(engine), wrapper_of(engine.optimizer)
    divisor = engine.gradient_accumulation_steps() / bare.divided_by
    if passes.last_reduction == engine.micro_steps and engine.seq_dp_world_size > 1:
        raise _refusal("after the engine's own last pass, so the other ranks may not have run it")
    if bare.versions != gradient_versions(engine):
        raise _refusal("and its gradients were clipped or changed before the engine had reduced them")
    if bare.follows_a_clear:
        raise _refusal("and its gradients cannot be told from those of a pass that the script had cleared")
    if divisor != 1 and (passes.step.has_sums or engine.is_gradient_accumulation_boundary()):
        raise _refusal("and its gradients can no longer be divided by the accumulation steps")
    PATCH.changed_results(_NOT_REDUCED)
    passes.habits.before(engine.is_gradient_accumulation_boundary()).note_no_clear()
    if wrapper.wipes_grad:
        wrapper.finish_pass()
    with as_engine_backward([engine]):
        passes.trains_bare = True
    if divisor != 1:
        wrapper.divide(divisor)


def _note_edit(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """ZeRO-3's setters write to its sums, which a bare pass has yet to join."""
    if (bare := OF_OPTIMIZER.of(optimizer).step.left.get(Left.BARE)) is not None:
        bare.ended.versions.append(-1)
    return original(optimizer, *args, **kwargs)


def _refusal(why: str) -> GradfixError:
    PATCH.acted()
    return GradfixError(
        f"a loss.backward() went through engine.module, past the engine, {why}. To train on its gradients, use "
        "engine.backward(loss) or engine.scale(loss).backward(). To drop them, call engine.zero_grad()."
    )


def _is_no_pipeline(engine: Engine) -> bool:
    return not engine.pipeline_parallelism


PATCH: Patch = Patch(
    id="engine-direct-backward",
    fault="loss.backward() divides gradients by the accumulation steps twice or never, or leaves them unreduced",
    affected=">=0.18.3",
    silent=True,
    changes_numbers="after a direct loss.backward(), every gradient is divided by the accumulation steps once",
    configs=({"zero_stage": (1, 2, 3)},),
    only_if="the script calls loss.backward() itself, and the model returns anything but one tensor from one call",
    probe=_probe,
    handlers=(Handler(STAGE3_SET_GRADIENT, _note_edit), Handler(STAGE3_SET_LOCAL_GRADIENT, _note_edit)),
    listeners=(
        events.direct_pass_claimed.calls(_report, concerns=_is_no_pipeline),
        events.another_engine_let_through.calls(lambda engine: PATCH.acted(), concerns=_is_no_pipeline),
        events.unclaimed_pass_found.calls(_judge),
    ),
    shares=(OUTPUT_HOOKS,),
)
