"""Find a foreign instruction that speaks DeepSpeed's protocol itself, instead of calling DeepSpeed's instruction."""

from __future__ import annotations

from .....registry import shape
from .....views.pipeline import InstructionTable

_METHODS = {
    "SendActivation": "_exec_send_activations",
    "RecvActivation": "_exec_recv_activations",
    "SendGrad": "_exec_send_grads",
    "RecvGrad": "_exec_recv_grads",
}
_SENDS_FOR_ITSELF = {"p2p", "send", "recv", "isend", "irecv", "_queue_p2p"}


def rival_in(table: InstructionTable) -> str:
    """Who has replaced which transfer, or "". An entry of the table may be any function, so no `Target` names it."""
    from deepspeed.runtime.pipe import schedule

    for instruction, method in _METHODS.items():
        for layer in shape.layers(table.get(getattr(schedule, instruction))):
            code = getattr(layer, "__code__", None)
            if code and not shape.is_from(layer, "deepspeed") and _SENDS_FOR_ITSELF.intersection(code.co_names):
                return f"{shape.home_of(layer)} has replaced {method} with its own way of sending between stages"
    return ""
