"""Carry the weights that a script writes after `initialize` over to the master copy, from which each step starts."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from ...checkpoint.seams import LOAD
from ...engine.seams import INIT, TAKE_STEP
from .. import seams

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    TAKE_STEP.expect(uses=["optimizer", "step"])
    LOAD.expect(takes=["load_optimizer_states", "load_module_only"])
    for seam in (seams.SET_MASTER, seams.SET_LOCAL_MASTER):
        seam.expect(starts_with=["param"])


PATCH = Patch(
    id="engine-written-weights",
    fault="the next step undoes weights that the script loads or writes after initialize",
    silent=True,
    changes_numbers="training goes on from the weights that the script wrote, and not from the optimizer's older copy",
    configs=({"zero_stage": (1, 2, 3)}, {"precision": ("fp16", "bf16")}),
    only_if="the script changes weights after deepspeed.initialize, as load_state_dict or a clamp does",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(INIT, _handlers.start_watch),
        Handler(TAKE_STEP, _handlers.step),
        Handler(LOAD, _handlers.load),
        Handler(seams.SAVE, _handlers.save),
        Handler(seams.SET_MASTER, _handlers.set_master),
        Handler(seams.SET_LOCAL_MASTER, _handlers.set_master),
    ),
)
