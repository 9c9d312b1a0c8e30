"""Load the optimizer's state of an fp32 model with experts and no ZeRO from the file in which it was saved."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.engine import Engine, restores_optimizer
from ....views.wrappers import only_infers, wrapper_of
from . import seams
from ._without_zero import state_with_experts


def _probe() -> None:
    seams.LOAD_MODEL.expect(uses=["optim_checkpoint", "has_moe_layers"], starts_with=["self", "load_dir", "tag"])
    operands = seams.LOAD_MODEL.operands()
    # Faulty code falls back on the model's file a second time, after it has read the experts'.
    if sum(pair == ("checkpoint", "optim_checkpoint") for pair in zip(operands, operands[1:])) < 2:
        raise NotNeeded("the state is read from the experts' file")


def _has_plain_experts(engine: Engine) -> bool:
    return engine.has_moe_layers and not (only_infers(engine) or wrapper_of(engine.optimizer).wraps)


def _load_state(original: Original, engine: Engine, folder: str, tag: str, *args: Any, **kwargs: Any) -> Any:
    options = seams.LOAD_MODEL.by_name(args, kwargs, after=3)
    if not (_has_plain_experts(engine) and restores_optimizer(options)):
        return original(engine, folder, tag, *args, **kwargs)
    path, client_state = original(engine, folder, tag, **{**options, "load_optimizer_states": False})
    if path is not None:
        PATCH.acted()
        engine.optimizer.load_state_dict(state_with_experts(engine, folder, tag))
    return path, client_state


PATCH = Patch(
    id="engine-expert-optimizer",
    fault="in fp32 and without ZeRO, a model with experts cannot load its optimizer's state",
    affected="<0.19.3",
    configs=({"zero_stage": (0,), "precision": ("fp32",)},),
    only_if="the model has experts, and the script calls engine.load_checkpoint",
    probe=_probe,
    handlers=(Handler(seams.LOAD_MODEL, _load_state),),
)
