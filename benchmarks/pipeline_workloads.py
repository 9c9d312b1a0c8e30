"""Two-stage transformers for the pipeline benchmark."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

MICRO_BATCH, HEADS, VOCABULARY, LAYERS = 2, 4, 64, 4


class Workload(NamedTuple):
    width: int = 128
    length: int = 128
    micro_batches: int = 8
    mask: bool = False  # a float attention mask travels with the hidden states
    auxiliary_loss: bool = False  # so does a running loss
    frozen_half: bool = False
    extra_tensors: int = 0  # small integer tensors that are only passed on

    def build(self, workaround: bool = False) -> tuple[list[nn.Sequential], torch.Tensor, torch.Tensor]:
        """The stages, and a step's token ids and targets.

        Stock DeepSpeed needs its users' `workaround`: every float tensor that crosses is made to require a gradient.
        """
        torch.manual_seed(0)
        blocks = [Block(self, last=index == LAYERS - 1) for index in range(LAYERS)]
        first = nn.Sequential(Embedding(self, workaround), *blocks[: LAYERS // 2]).requires_grad_(not self.frozen_half)
        rows = self.micro_batches * MICRO_BATCH
        ids, targets = torch.randint(VOCABULARY, (rows, self.length)), torch.randn(rows, self.length, self.width)
        return [first, nn.Sequential(*blocks[LAYERS // 2 :])], ids, targets


WORKLOADS = {
    "plain": Workload(),
    "tiny": Workload(width=16, length=8),
    "float_mask": Workload(width=64, length=256, mask=True),
    "auxiliary_loss": Workload(auxiliary_loss=True),
    "frozen_half": Workload(frozen_half=True),
}


class Embedding(nn.Embedding):
    def __init__(self, workload: Workload, workaround: bool) -> None:
        super().__init__(VOCABULARY, workload.width)
        self.workload, self.workaround = workload, workaround

    def forward(self, ids: torch.Tensor) -> Any:
        workload, stream = self.workload, [super().forward(ids)]
        if workload.mask:
            stream.append(torch.full((len(ids), 1, workload.length, workload.length), -1e9).triu(1))
        if workload.auxiliary_loss:
            stream.append(stream[0].square().mean()[None])
        stream = [tensor.requires_grad_() if self.workaround else tensor for tensor in stream]
        stream += [torch.arange(8) for _ in range(workload.extra_tensors)]
        return tuple(stream) if len(stream) > 1 else stream[0]


class Block(nn.Module):
    def __init__(self, workload: Workload, last: bool) -> None:
        super().__init__()
        width, self.workload, self.last = workload.width, workload, last
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, stream: Any) -> Any:
        hidden, *rest = stream if isinstance(stream, tuple) else [stream]
        mask = rest[0] if self.workload.mask else None
        query, key, value = self.project(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        hidden = hidden + attended.transpose(1, 2).flatten(2)
        hidden = hidden + self.mlp(hidden)
        if self.workload.auxiliary_loss:
            rest[0] = rest[0] + hidden.square().mean()
            hidden = hidden + 1e-3 * rest[0] if self.last else hidden
        return hidden if self.last or not rest else (hidden, *rest)
