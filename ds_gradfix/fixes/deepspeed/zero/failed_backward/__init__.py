"""Let a ZeRO job go on after a backward pass that raised halfway, or that another engine ran through its model."""

from __future__ import annotations

from .....registry import Handler, Patch, Target, lazy_module
from .....views.wrappers import has_known_sums
from ...passes import events
from ...stage3.seams import END_GATHERING
from ..seams import OPTIMIZER

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    Target(f"{OPTIMIZER}.reduce_ipg_grads").expect(uses=["params_already_reduced", "extra_large_param_to_reduce"])
    Target(f"{OPTIMIZER}._release_ipg_buffers").expect(uses=["grads_in_partition"])


PATCH = Patch(
    id="zero-failed-backward",
    fault="after a backward pass that raised, or that another engine ran, the next one crashes on ZeRO's buckets",
    requires=("zero-stage3-sums",),  # or the next pass would overwrite what the failed one has added
    configs=({"zero_stage": (1, 2, 3)},),
    only_if="the script catches an error in backward, such as running out of memory, or trains a GAN",
    probe=_probe,
    handlers=(Handler(END_GATHERING, _handlers.forget_users),),
    listeners=(
        events.foreign_pass_begins.calls(_handlers.before_foreign_pass, concerns=has_known_sums),
        events.unusual_pass_ended.calls(_handlers.note_what_is_left, concerns=has_known_sums),
        events.unfinished_pass_found.calls(_handlers.wind_up),
    ),
)
