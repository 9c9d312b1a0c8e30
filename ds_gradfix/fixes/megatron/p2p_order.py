"""Stop an activation and a gradient from changing places between two interleaved stages."""

from __future__ import annotations

from ...registry import Edits, Patch

PATCH_ID = "megatron-p2p-order"


def install(edits: Edits) -> None:
    from ._send_order import SendOrder

    SendOrder(PATCH_ID).install(edits)


PATCH = Patch(
    id=PATCH_ID,
    fault="two interleaved stages take each other's gradients for activations",
    affected="<0.20",
    fixed_in="0.20.1",
    install=install,
    silent=True,
    changes_numbers="two interleaved stages with batch_p2p_comm no longer swap activations and gradients",
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/1450", "https://github.com/NVIDIA/Megatron-LM/issues/5271"),
    only_if="two pipeline stages are interleaved, with batch_p2p_comm or variable_seq_lengths",
)
