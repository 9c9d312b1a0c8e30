"""Keep the hooks on a model's outputs out of `torch.autograd.grad`, which trains nothing."""

from __future__ import annotations

from ....registry import Patch, Target, Unrecognised
from ....views.engine import Engine
from ..passes import OUTPUT_HOOKS, events


def _probe() -> None:
    for path in ("torch.autograd:_is_checkpoint_valid", "torch:_C._current_autograd_node"):
        if not Target(path).exists():
            raise Unrecognised(f"{path} does not exist")


def _report(engine: Engine) -> None:
    if (steps := engine.gradient_accumulation_steps()) > 1:
        PATCH.changed_results(f"torch.autograd.grad through the engine's outputs was {steps} times too small")
    else:
        PATCH.acted()


PATCH = Patch(
    id="engine-autograd-grad",
    fault="torch.autograd.grad through the engine's outputs is divided by the accumulation steps, or raises",
    affected=">=0.18.3",
    silent=True,
    requires=("engine-direct-backward",),  # which tells backward(inputs=parameters) from a query
    only_if="the script calls torch.autograd.grad on the engine's output, as a gradient penalty does",
    probe=_probe,
    listeners=(events.query_let_through.calls(_report),),
    shares=(OUTPUT_HOOKS,),
)
