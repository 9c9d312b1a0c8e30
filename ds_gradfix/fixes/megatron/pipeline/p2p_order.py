"""Stop an activation and a gradient from changing places between two interleaved stages.

Messages between two ranks are matched in order. Megatron receives the activation first, but sends it last. With two
stages both sends have one destination, so exchanging the two arguments changes their order and nothing else.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ....registry import Handler, NotNeeded, Original, Patch, Seam, Unrecognised
from ....views.megatron import Communicator, ParallelConfig, groups_of_schedule, pipeline_groups
from .. import seams
from ..peers import confirm_peers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ACTIVATION, _GRADIENT = "tensor_send_next", "tensor_send_prev"
_SHAPE_SEAMS = (seams.SEND_SHAPES, seams.COMMUNICATOR_SEND_SHAPES)


def _sends_gradient_first(seam: Seam) -> bool:
    """Local variables are numbered in the order of their first assignment."""
    seam.expect(takes=[_ACTIVATION, _GRADIENT], uses=["send_prev_op", "send_next_op"])
    names = seam.own_code()[-1].__code__.co_varnames
    return names.index("send_prev_op") < names.index("send_next_op")


def _misorders_shapes(seam: Seam) -> bool:
    return "_batched_p2p_ops" not in seam.words() and _sends_gradient_first(seam)


def _probe() -> None:
    if not _sends_gradient_first(seams.BATCHED_P2P):
        raise NotNeeded("_batched_p2p_ops already sends the activation first")
    seams.BATCHED_P2P.expect(takes=["group"])
    seams.INTERLEAVED_SCHEDULE.expect(takes=["model"])
    if not any(map(Seam.exists, _SHAPE_SEAMS)):
        raise Unrecognised("there is no _communicate_shapes")


def _confirm_pairs(original: Original, **options: Any) -> Any:
    """In a short step only the peer may send both tensors at once, so `_exchanged` never confirms on this rank."""
    losses = original(**options)
    for group in groups_of_schedule(options):
        if group.size() == 2:
            confirm_peers(group)
    return losses


def _sends_both_to_one_rank(arguments: dict[str, Any], group: ProcessGroup) -> bool:
    return arguments[_ACTIVATION] is not None and arguments[_GRADIENT] is not None and group.size() == 2


def _exchanged(arguments: dict[str, Any], group: ProcessGroup) -> dict[str, Any]:
    confirm_peers(group)
    return {**arguments, _ACTIVATION: arguments[_GRADIENT], _GRADIENT: arguments[_ACTIVATION]}


def _send_tensors(original: Original, **options: Any) -> Any:
    if _sends_both_to_one_rank(options, options["group"]):
        options = _exchanged(options, options["group"])
        PATCH.changed_results(on_every_rank=False)
    return original(**options)


def _send_shapes(seam: Seam, original: Original, *args: Any, **kwargs: Any) -> Any:
    arguments = seam.by_name(args, kwargs)
    communicator: Communicator | None = arguments.get("self")
    config: ParallelConfig = arguments["config"] if communicator is None else communicator.config
    group = pipeline_groups(communicator.pp_group if communicator else None)[0]
    if config.use_ring_exchange_p2p or not _sends_both_to_one_rank(arguments, group):
        return original(*args, **kwargs)
    arguments = _exchanged(arguments, group)
    if arguments[_ACTIVATION].shape != arguments[_GRADIENT].shape:
        PATCH.changed_results(on_every_rank=False)
    return original(*list(arguments.values())[: len(args)], **{name: arguments[name] for name in kwargs})


PATCH = Patch(
    id="megatron-p2p-order",
    fault="two interleaved stages take each other's gradients for activations",
    affected="<0.20.1",
    silent=True,
    changes_numbers="two interleaved stages with batch_p2p_comm no longer swap activations and gradients",
    configs=({"pipeline_stages": (2,), "interleaved": (True,), "overlap_p2p": (False,)},),
    only_if="two pipeline stages are interleaved, with batch_p2p_comm or variable_seq_lengths",
    probe=_probe,
    protocol=1,
    handlers=(
        Handler(seams.INTERLEAVED_SCHEDULE, _confirm_pairs),
        Handler(seams.BATCHED_P2P, _send_tensors),
        *(Handler(seam, partial(_send_shapes, seam), needed=partial(_misorders_shapes, seam)) for seam in _SHAPE_SEAMS),
    ),
)
