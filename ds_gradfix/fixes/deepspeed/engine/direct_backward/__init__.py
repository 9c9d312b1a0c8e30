"""Make a direct `loss.backward()` give the gradients that `engine.backward(loss)` should."""

from __future__ import annotations

from .....registry import Handler, Patch, lazy_module
from ...zero.sums import KNOWN_SUMS
from .. import seams
from ..output_hooks import MUTABLE_HOOKS
from ..prologue import SINGLE_PROLOGUE

_handlers, _bare = (lazy_module(f"{__name__}.{name}") for name in ("handlers", "bare"))


def _probe() -> None:
    seams.DIVIDE_AT_OUTPUT.expect(uses=["gradient_accumulation_steps"])
    seams.PROLOGUE.expect(uses=["_support_torch_style_backward"])
    seams.POST_HOOK.expect(uses=["_running_engine_backward", "_backward_epilogue"])
    seams.SCALE.expect(lacks=["gradient_accumulation_steps"])


PATCH = Patch(
    id="engine-direct-backward",
    fault="loss.backward() divides gradients by the accumulation steps twice or never, or leaves them unreduced",
    affected=">=0.18.3",
    silent=True,
    changes_numbers="after a direct loss.backward(), every gradient is divided by the accumulation steps once",
    requires=("zero-cleared-gradients",),  # a pass that DeepSpeed used to overlook now reaches the sums
    configs=({"zero_stage": (1, 2, 3)},),
    only_if="the script calls loss.backward() itself, and the model returns anything but one tensor from one call",
    probe=_probe,
    handlers=(
        Handler(seams.INIT, _handlers.note_engine),
        Handler(seams.HOOK_OUTPUTS, _handlers.note_forward),
        Handler(seams.AUTOGRAD_BACKWARD, _handlers.backward),
        Handler(seams.BACKWARD, _bare.before_own_pass),
        Handler(seams.PROLOGUE, _handlers.let_another_engines_pass_through),
        Handler(seams.REDUCE, _bare.note_end_of_pass),
        Handler(seams.STEP, _bare.before_step),
    ),
    shares=(MUTABLE_HOOKS, SINGLE_PROLOGUE, KNOWN_SUMS),
)
