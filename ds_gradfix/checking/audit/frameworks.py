"""What the audit needs to know of the frameworks: the model's parts, its pipeline stage, and when a step ends."""

from __future__ import annotations

import sys
from typing import Any, Callable, NamedTuple

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import SettingsError
from ...registry import Edits
from ..hooks import Observer


class StepFacts(NamedTuple):
    skipped: bool | None = None  # by a loss scaler; None where that must be inferred from the gradients
    moves_weights: bool = True  # false at a learning rate of zero
    raised: bool = False


def is_engine(model: Any) -> bool:
    engines = sys.modules.get("deepspeed.runtime.engine")
    return engines is not None and isinstance(model, engines.DeepSpeedEngine)


def roots_of(model: Any) -> dict[str, nn.Module]:
    """The modules to watch, by the prefix that their parameters' names get."""
    chunks = list(model) if isinstance(model, (list, tuple)) else [model]
    for chunk in chunks or [model]:
        if not isinstance(chunk, nn.Module):
            raise SettingsError(
                "audit() takes a torch.nn.Module, a list of them or a DeepSpeed engine, "
                f"not the {type(chunk).__name__} {chunk!r:.80}"
            )
    modules = [chunk.module if is_engine(chunk) else chunk for chunk in chunks]
    return {"": modules[0]} if len(modules) == 1 else {f"chunk{n}": module for n, module in enumerate(modules)}


def stage_of(model: Any) -> int | None:
    for name in ("stage_id", "pipeline_parallel_rank"):  # DeepSpeed's and neuronx-distributed's
        if isinstance(stage := getattr(model, name, None), int):
            return stage
    state = sys.modules.get("megatron.core.parallel_state")
    if (
        state is not None
        and state.model_parallel_is_initialized()
        and state.get_pipeline_model_parallel_world_size() > 1
    ):
        return int(state.get_pipeline_model_parallel_rank())
    return None


def _has_learning_rate(optimizer: Any) -> bool:
    return any(group.get("lr") != 0 for group in getattr(optimizer, "param_groups", None) or [{}])


def follow_engine(engine: Any, edits: Edits, end_step: Callable[[StepFacts], None]) -> None:
    def take_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        moves_weights, skipped_before = _has_learning_rate(engine.optimizer), engine.skipped_steps
        scaler = getattr(engine, "torch_autocast_z0_gradscaler", None)
        scale_before = scaler.get_scale() if scaler else 0
        try:
            result = original(*args, **kwargs)
        except Exception:  # the loss scale has reached its minimum, say: the last chance to tell whose fault that is
            end_step(StepFacts(skipped=False, raised=True))
            raise
        # With bf16 DeepSpeed can skip a step too, but no change of scale will cure it.
        skipped = engine.skipped_steps > skipped_before and not engine.bfloat16_enabled()
        end_step(StepFacts(skipped or bool(scaler and scaler.get_scale() < scale_before), moves_weights))
        return result

    edits.wrap(engine, "_take_model_step", take_step)


def follow_megatron(last_chunk: nn.Module, edits: Edits, end_step: Callable[[StepFacts], None]) -> None:
    """Under Megatron's DDP a step's gradients are complete once the last chunk's are reduced."""

    def reduce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        end_step(StepFacts())
        return result

    if hasattr(last_chunk, "finish_grad_sync"):
        edits.wrap(last_chunk, "finish_grad_sync", reduce)


def follow_optimizers(edits: Edits, stepped: Callable[[Any, StepFacts], None]) -> None:
    """Report the end of every optimizer's step.

    The audit usually ends inside that report, while torch loops over the hooks, and only the last hook can be removed
    there. So a hook before each step appends one that runs once.
    """
    waiting: dict[int, Any] = {}

    def before(optimizer: Any, *_: Any) -> None:
        if id(optimizer) not in waiting:
            waiting[id(optimizer)] = optimizer.register_step_post_hook(Observer(after))

    def after(optimizer: Any, *_: Any) -> None:
        waiting.pop(id(optimizer)).remove()
        found_inf = getattr(optimizer, "found_inf", None)  # how GradScaler tells a fused optimizer to skip
        stepped(optimizer, StepFacts(found_inf is not None and bool(found_inf), _has_learning_rate(optimizer)))

    def undo() -> None:
        for handle in (everywhere, *waiting.values()):
            handle.remove()

    everywhere = register_optimizer_step_pre_hook(Observer(before))
    edits.on_undo(undo)
