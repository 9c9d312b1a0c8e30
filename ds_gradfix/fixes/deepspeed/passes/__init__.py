"""The one owner of a backward pass. `follow` wraps the engine, keeps the `record`, and tells of `events`."""

from __future__ import annotations

from ....registry import Handler, Shared, Target, lazy_module
from ..checkpoint.seams import LOAD
from ..engine import seams
from .record import OWNER

_follow, _output_hooks = (lazy_module(f"{__name__}.{name}") for name in ("follow", "output_hooks"))

SHARED = Shared(
    id=OWNER,
    handlers=(
        Handler(seams.INIT, _follow.build),
        Handler(seams.BACKWARD, _follow.backward),
        Handler(seams.AUTOGRAD_BACKWARD, _follow.run_autograd),
        Handler(seams.AUTOGRAD_GRAD, _follow.query),
        # From 0.18.3 a pass can also begin and end in hooks.
        Handler(seams.PROLOGUE, _follow.prologue, needed=seams.POST_HOOK.exists),
        Handler(seams.EPILOGUE, _follow.epilogue, needed=seams.POST_HOOK.exists),
        Handler(seams.REDUCE, _follow.reduce),
        Handler(seams.STEP, _follow.step),
        Handler(seams.TAKE_STEP, _follow.update),
        Handler(LOAD, _follow.load),
    ),
)


def _expect_output_hooks() -> None:
    Target(f"{seams.ENGINE}.forward").expect(uses=["register_output_backward_hooks", "_backward_prologue_per_tensor"])
    seams.MAKE_OUTPUT_HOOK.expect(
        takes=["tensor"], uses=["preprocess_done", "preprocess_once_fn", "preprocess_per_tensor_fn"]
    )


def expect_prologue() -> None:
    """For the probe of a patch that has the prologue run ahead of a pass."""
    seams.PROLOGUE.expect(uses=["_running_engine_backward", "enter_backward"])


OUTPUT_HOOKS = Shared(
    id="output-hooks",
    probe=_expect_output_hooks,
    handlers=(
        Handler(seams.HOOK_OUTPUTS, _output_hooks.note_forward),
        Handler(seams.MAKE_OUTPUT_HOOK, _output_hooks.make_hook),
    ),
)
