"""Let ZeRO-3 gather and release the weights in every backward pass over a retained graph.

Each module counts the outputs and inputs of its forward, and backward uses those counts up. They are given back after a
pass that keeps its graph.
"""

from __future__ import annotations

from typing import Any, Callable

from ....registry import Patch, Target, Unrecognised
from ....views.engine import Engine
from ..passes import events
from . import seams

_GATHERS, _RELEASES = "applied_pre_backward_ref_cnt", "ds_grads_remaining"


def _probe() -> None:
    for name in ("_register_deepspeed_module", "_register_hooks_recursively"):
        if (register := Target(f"{seams.OFFLOAD}.{name}")).exists():
            register.expect(uses=[_GATHERS, _RELEASES])
            return
    raise Unrecognised("ZeRO-3 hooks its modules in an unknown way")


def _keep_counts(engine: Engine) -> Callable[[], None]:
    """Note the model's counts before a pass, and return the function that restores them after it."""
    model = engine.module
    states = [vars(module) for module in model.modules()]
    counts = [(state, key, state[key]) for state in states for key in (_GATHERS, _RELEASES) if key in state]

    def give_back() -> None:
        used = [(state, key, before, state[key]) for state, key, before in counts if state[key] < before]
        if not used:
            return
        PATCH.acted()
        for state, key, before, _ in used:
            state[key] = before

        def take_back_unused(*_: Any) -> None:
            """0.16.0 to 0.16.7 add the next forward's inputs to the count, and would never release the weights."""
            hook.remove()
            for state, key, before, after in used:
                if key == _RELEASES and state[key] == before:
                    state[key] = after

        hook = model.register_forward_pre_hook(take_back_unused, prepend=True)

    return give_back


def _is_stage3(engine: Engine) -> bool:
    return engine.zero_optimization_stage() == 3


PATCH = Patch(
    id="zero-stage3-retained-graph",
    fault="with ZeRO-3, a second backward pass over a retained graph crashes on released weights",
    requires=("zero-stage3-sums",),  # or the second pass would overwrite the first one's gradients
    configs=({"zero_stage": (3,)},),
    only_if="the script passes retain_graph=True, and goes through that graph again",
    protocol=1,
    probe=_probe,
    listeners=(events.graph_retained.calls(_keep_counts, concerns=_is_stage3),),
)
