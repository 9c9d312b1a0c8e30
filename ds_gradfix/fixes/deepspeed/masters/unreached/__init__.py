"""Leave alone the weights and moments of a parameter that no rank's loss has reached, as PyTorch does."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from .....views.engine import Engine
from .....views.wrappers import only_infers, uses_deepcompile, wrapper_of
from ...engine.seams import INIT, TAKE_STEP
from ...passes import events
from .. import seams

_handlers = lazy_module(f"{__name__}.handlers")


def steps_on_hooked_gradients(engine: Engine) -> bool:
    wrapper = wrapper_of(engine.optimizer)
    return not (only_infers(engine) or uses_deepcompile(engine)) and (wrapper.is_exact() or not wrapper.wraps)


PATCH = Patch(
    id="engine-unreached-weights",
    fault="weight decay and momentum move parameters that no loss has reached",
    silent=True,
    changes_numbers="a parameter that no rank's loss has reached keeps its weights and moments in that step",
    only_if="some steps leave a trainable parameter unused, or the script freezes one after initialize",
    protocol=2,
    probe=lambda: TAKE_STEP.expect(uses=["optimizer", "step"]),
    handlers=(
        Handler(INIT, _handlers.start_marking),
        Handler(seams.COPY_BACK_AT_ONCE, _handlers.copy_back_afterwards),
    ),
    listeners=(
        events.discarding.calls(_handlers.forget_cleared),
        events.before_update.calls(_handlers.prepare, concerns=steps_on_hooked_gradients),
        events.after_update.calls(_handlers.start_afresh),
    ),
)
