"""Send the activation before the gradient when both go to the same rank.

Messages between two ranks are matched in order. Megatron receives the activation first, but sends it last. With two
stages both sends have one destination, so exchanging the two arguments changes their order and nothing else.
"""

from __future__ import annotations

from typing import Any, Callable

import torch.distributed as dist

from ...registry import Edits, NotNeeded, Unrecognised
from ...registry.shape import expect, layers, parameters, words
from ._peers import Peers
from ._targets import core, groups_of_schedule, pipeline_groups

Function = Callable[..., Any]
_ACTIVATION, _GRADIENT = "tensor_send_next", "tensor_send_prev"


def _sends_gradient_first(function: Any) -> bool:
    """Local variables are numbered in the order of their first assignment."""
    for layer in layers(function):
        names = getattr(getattr(layer, "__code__", None), "co_varnames", ())
        if "send_prev_op" in names and "send_next_op" in names:
            return names.index("send_prev_op") < names.index("send_next_op")
    raise Unrecognised(f"cannot tell in which order {function.__name__} sends")


class SendOrder:
    def __init__(self, patch_id: str) -> None:
        self._peers = Peers(patch_id, protocol=1)
        self._shape_parameters: list[str] = []

    def install(self, edits: Edits) -> None:
        p2p, schedules = core("pipeline_parallel.p2p_communication"), core("pipeline_parallel.schedules")
        if not _sends_gradient_first(expect(p2p, "_batched_p2p_ops", takes=[_ACTIVATION, _GRADIENT, "group"])):
            raise NotNeeded("_batched_p2p_ops already sends the activation first")
        edits.wrap(p2p, "_batched_p2p_ops", self._send_tensors)
        edits.wrap(schedules, "forward_backward_pipelining_with_interleaving", self._run_schedule)
        owner = getattr(p2p, "P2PCommunicator", p2p)
        send_shapes = expect(owner, "_communicate_shapes", takes=[_ACTIVATION, _GRADIENT])
        if "_batched_p2p_ops" not in words(send_shapes) and _sends_gradient_first(send_shapes):
            self._shape_parameters = parameters(send_shapes)
            edits.wrap(owner, "_communicate_shapes", self._send_shapes)

    def _run_schedule(self, original: Function, **options: Any) -> Any:
        pairs = [group for group in groups_of_schedule(options) if dist.get_world_size(group) == 2]
        for group in pairs:
            self._peers.post(group)
        losses = original(**options)
        for group in pairs:  # in a short step it may be only the peer that sends both at once
            self._peers.confirm(group)
        return losses

    def _send_tensors(self, original: Function, **options: Any) -> Any:
        return original(**self._reordered(options, options["group"]))

    def _send_shapes(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._shape_parameters, args), **kwargs)
        communicator = arguments.get("self")
        config = arguments["config"] if communicator is None else communicator.config
        if not config.use_ring_exchange_p2p:
            arguments = self._reordered(arguments, pipeline_groups(getattr(communicator, "pp_group", None))[0])
        values = list(arguments.values())
        return original(*values[: len(args)], **{name: arguments[name] for name in kwargs})

    def _reordered(self, arguments: dict[str, Any], group: Any) -> dict[str, Any]:
        activation, gradient = arguments[_ACTIVATION], arguments[_GRADIENT]
        if activation is None or gradient is None or dist.get_world_size(group) != 2:
            return arguments
        self._peers.confirm(group)
        return {**arguments, _ACTIVATION: gradient, _GRADIENT: activation}
