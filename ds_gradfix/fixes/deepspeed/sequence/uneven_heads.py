"""Share out attention heads that the number of Ulysses ranks does not divide."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....errors import GradfixError
from ....registry import Handler, NotNeeded, Original, Patch
from . import seams

if TYPE_CHECKING:
    import torch

_HEADS = 2  # the dimension, whether the batch or the sequence comes first


def _probe() -> None:
    if "num_kv_heads" in seams.EXCHANGE.parameters():
        raise NotNeeded("the exchange is already told the number of key heads")
    seams.EXCHANGE.expect(starts_with=["input", "scatter_idx"], takes=["group"], uses=["set_num_kv_heads"])
    seams.ATTEND.expect(starts_with=["self", "query", "key"])


def _takes_local_heads_for_all() -> bool:
    operands = seams.EXCHANGE.operands()
    return "scatter_idx" not in operands[: operands.index("set_num_kv_heads")]


def _split_by_key_heads(
    original: Original, layer: Any, query: torch.Tensor, key: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stock takes the number of heads from the first uneven tensor, and so parts query heads from their key head."""
    from deepspeed import comm
    from deepspeed.module_inject.tp_shard import get_num_kv_heads, set_num_kv_heads

    if key.dim() > _HEADS and key.shape[_HEADS] != query.shape[_HEADS] and get_num_kv_heads() is None:
        heads, ranks = key.shape[_HEADS], comm.get_world_size(layer.spg)
        if heads < ranks:
            PATCH.acted()
            raise GradfixError(
                f"Ulysses cannot share {heads} key heads among {ranks} ranks. Repeat the key and value heads before "
                "DistributedAttention, or use fewer sequence-parallel ranks."
            )
        if heads % ranks:
            PATCH.acted()
            set_num_kv_heads(heads)
    return original(layer, query, key, *args, **kwargs)


def _pad_local_heads(original: Original, tensor: torch.Tensor, scatter_idx: int, *args: Any, **kwargs: Any) -> Any:
    """On the way back each rank has only its own heads, whose number stock mistakes for an uneven total."""
    import torch
    from deepspeed import comm
    from deepspeed.module_inject.tp_shard import get_num_kv_heads

    given = seams.EXCHANGE.by_name((tensor, scatter_idx, *args), kwargs)
    ranks, heads = comm.get_world_size(given["group"]), tensor.shape[_HEADS]
    if scatter_idx >= _HEADS or not heads % ranks or given.get("async_op") or get_num_kv_heads() is not None:
        return original(tensor, scatter_idx, *args, **kwargs)
    PATCH.acted()
    joined = original(torch.nn.functional.pad(tensor, (0, 0, 0, -heads % ranks)), scatter_idx, *args, **kwargs)
    return joined.unflatten(_HEADS, (ranks, -1)).narrow(_HEADS + 1, 0, heads).flatten(_HEADS, _HEADS + 1)


PATCH = Patch(
    id="sequence-uneven-heads",
    fault="Ulysses crashes, or pairs the wrong heads, if its ranks do not divide the key heads",
    affected=">=0.15.4,<0.19.7",
    only_if="the model uses DistributedAttention with such a number of heads",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.ATTEND, _split_by_key_heads),
        Handler(seams.EXCHANGE, _pad_local_heads, needed=_takes_local_heads_for_all),
    ),
)
