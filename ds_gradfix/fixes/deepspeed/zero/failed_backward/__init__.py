"""Let a ZeRO job go on after a backward pass that raised halfway, or that another engine ran through its model."""

from __future__ import annotations

from .....registry import Handler, Patch, Target, lazy_module
from ...engine import seams
from ...stage3.seams import END_GATHERING
from ..seams import OPTIMIZER
from ..sums import KNOWN_SUMS

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    Target(f"{OPTIMIZER}.reduce_ipg_grads").expect(uses=["params_already_reduced", "extra_large_param_to_reduce"])
    Target(f"{OPTIMIZER}._release_ipg_buffers").expect(uses=["grads_in_partition"])


PATCH = Patch(
    id="zero-failed-backward",
    fault="after a backward pass that raised, or that another engine ran, the next one crashes on ZeRO's buckets",
    affected="",
    # Without the first, the next pass would overwrite what the failed one has added. The second closes the watch.
    requires=("zero-stage3-sums", "zero-cleared-gradients"),
    configs=({"zero_stage": (1, 2, 3)},),
    only_if="the script catches an error in backward, such as running out of memory, or trains a GAN",
    probe=_probe,
    handlers=(
        Handler(seams.AUTOGRAD_BACKWARD, _handlers.around_backward),
        Handler(seams.INIT, _handlers.note_engine),
        Handler(seams.BACKWARD, _handlers.before_pass),
        # From 0.18.3 a pass can also start in a hook on the model's output.
        Handler(seams.PROLOGUE, _handlers.before_pass, needed=seams.POST_HOOK.exists),
        Handler(seams.EPILOGUE, _handlers.end_pass, needed=seams.POST_HOOK.exists),
        Handler(seams.REDUCE, _handlers.finish_pass),
        Handler(seams.STEP, _handlers.around_step),
        Handler(END_GATHERING, _handlers.forget_users),
    ),
    shares=(KNOWN_SUMS,),
)
