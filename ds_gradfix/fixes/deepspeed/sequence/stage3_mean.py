"""Stop a sequence-parallel ZeRO-3 job whose loss does not make up for the mean that these releases take.

Every other stage, and every later release, adds the gradients of a sequence's ranks. The mean cannot simply be mended:
Hugging Face's Trainer and DeepSpeed's own recipe rely on it, and so does a script whose ranks each take a mean.
"""

from __future__ import annotations

from typing import Any, Iterator

from ....errors import GradfixError
from ....registry import Field, NotNeeded, Patch, Target
from ....views.engine import Engine
from ....views.graph import edges_from
from ....views.wrappers import scatters_gradients
from ..passes import events
from ..passes.record import passes_of
from ..stage3.seams import OPTIMIZER

_SCATTER = Target(f"{OPTIMIZER}._DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads")
# The backward of torch's differentiable collectives adds up the ranks' gradients.
_COLLECTIVES = ("_AllGather", "_AllReduce", "_Reduce", "AllGather", "AllReduce")
_SCALAR_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Where", "Stack", "Cat", "Select", "Unbind", "Copy")
_CHANGES_NO_VALUE = ("ToCopy", "View", "Alias", "Clone", "Squeeze", "Unsqueeze", "Expand", "Index", "Slice")


def _probe() -> None:
    if "sequence_parallel_size" in _SCATTER.words():
        raise NotNeeded("ZeRO-3 adds over the sequence's ranks")
    _SCATTER.expect(uses=["reduce_scatter_coalesced"])


def _averages_over_sequence(engine: Engine) -> bool:
    return scatters_gradients(engine) and engine.sequence_parallel_size > 1


def _loss_arithmetic(roots: Any) -> Iterator[Any]:
    """The nodes between the loss and the model, and the first ones beyond."""
    nodes, seen = [node for node, _ in edges_from(roots)], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        yield node
        if node.name().startswith(_SCALAR_ARITHMETIC + _CHANGES_NO_VALUE):
            nodes += [below for below, _ in node.next_functions]


def _makes_up(node: Any, ranks: int) -> bool:
    if node.name().startswith("Mul") and any(below is None for below, _ in node.next_functions):
        factor = node._saved_other if node.next_functions[0][0] is not None else node._saved_self
        return factor.numel() == 1 and float(factor) == ranks
    return bool(node.name().startswith(_COLLECTIVES))


def _judge(engine: Engine, roots: Any) -> None:
    ranks = engine.sequence_parallel_size
    if not _IS_JUDGED.set(engine, any(_makes_up(node, ranks) for node in _loss_arithmetic(roots))):
        PATCH.acted()
        raise GradfixError(
            f"before DeepSpeed 0.20.2, ZeRO-3 averages the gradients of a sequence's {ranks} ranks, where other stages "
            f"add them, and nothing in the loss makes up for that. If each rank's loss is a part of one sum, multiply "
            f'it by {ranks} before backward. If each is a mean of its own, list "{PATCH.id}" under disable.'
        )


def _before_gradients(engine: Engine) -> None:
    running = passes_of(engine).running
    if not _IS_JUDGED.of(engine) and running is not None and running.roots and running.thread is None:
        _judge(engine, running.roots)


def _before_backward(engine: Engine, weight: Any) -> None:
    if not _IS_JUDGED.of(engine):
        _judge(engine, [weight.loss])


PATCH: Patch = Patch(
    id="zero-stage3-sequence-mean",
    fault="ZeRO-3 averages over sequence-parallel ranks where it should add, which shrinks every gradient",
    affected="<0.20.2",
    silent=True,
    configs=({"zero_stage": (3,)},),
    only_if="the job uses Ulysses, and its loss does not make up for that; the patch then gives an error",
    probe=_probe,
    listeners=(
        events.weigh.calls(_before_backward, concerns=_averages_over_sequence),
        events.output_reached.calls(_before_gradients, concerns=_averages_over_sequence),
    ),
)
_IS_JUDGED = Field(PATCH.id, lambda engine: False)
