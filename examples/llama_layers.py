"""A transformers Llama cut into pipeline layers that pass (hidden, float mask, position ids, cos, sin)."""

from __future__ import annotations

from typing import Any, Tuple

import torch
from deepspeed.pipe import TiedLayerSpec
from torch import nn

Stream = Tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
IGNORED = -100


class Embedding(nn.Module):
    """Starts the stream. Of its five tensors, only the first can have a gradient."""

    def __init__(self, llama: Any) -> None:
        super().__init__()
        self.weight, self.rotary = llama.model.embed_tokens.weight, llama.model.rotary_emb

    def forward(self, inputs: tuple[torch.Tensor, torch.Tensor]) -> Stream:
        ids, is_token = inputs
        hidden = nn.functional.embedding(ids, self.weight)
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        visible = (positions <= positions.T) & is_token.bool()[:, None, None, :]
        mask = hidden.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(hidden.dtype).min)
        return (hidden, mask, positions, *self.rotary(hidden, positions))


class Decoder(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, stream: Stream) -> Stream:
        hidden, mask, positions, cos, sin = stream
        output = self.layer(hidden, attention_mask=mask, position_ids=positions, position_embeddings=(cos, sin))
        return output[0] if isinstance(output, tuple) else output, mask, positions, cos, sin


class FinalNorm(nn.Module):
    def __init__(self, llama: Any) -> None:
        super().__init__()
        self.norm = llama.model.norm

    def forward(self, stream: Stream) -> torch.Tensor:
        return self.norm(stream[0])


def as_layers(llama: Any) -> list[Any]:
    head = llama.lm_head
    if llama.config.tie_word_embeddings:
        head = TiedLayerSpec("embedding", Embedding, llama, forward_fn=lambda table, hidden: hidden @ table.weight.T)
    return [TiedLayerSpec("embedding", Embedding, llama), *map(Decoder, llama.model.layers), FinalNorm(llama), head]


def next_token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    predictions = logits[:, :-1].flatten(0, 1).float()
    return nn.functional.cross_entropy(predictions, labels[:, 1:].flatten(), ignore_index=IGNORED)
