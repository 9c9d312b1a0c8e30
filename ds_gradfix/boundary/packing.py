"""Where each tensor of a message travels: inside the host frame, in a shared device buffer, or on its own."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from .description import Description, TensorSpec, aligned
from .structure import builder

SMALL_BYTES = 1 << 16  # below this, copying a device tensor is cheaper than a message of its own


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() < SMALL_BYTES


def _bytes_of(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """Bytes travel on every backend, which bool, int16, complex and float8 do not. A view, if the tensor is dense."""
    dense = tensor.detach().resolve_conj().resolve_neg()
    dense = (dense.permute(spec.order) if spec.order else dense).contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _offsets(sizes: dict[int, int]) -> tuple[dict[int, int], int]:
    offsets, end = {}, 0
    for index, size in sizes.items():
        offsets[index], end = end, end + aligned(size)
    return offsets, end


class Packing:
    """Worked out once for a description, in the same way by sender and receiver."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.build = builder(description.skeleton, len(description.tensors))
        self._specs = specs = description.tensors
        self._strides = [spec.strides for spec in specs]
        self._sizes = sizes = {index: spec.nbytes for index, spec in enumerate(specs) if all(spec.shape)}
        self._in_frame, self.frame_bytes = _offsets({i: size for i, size in sizes.items() if specs[i].on_host})
        small = {i: size for i, size in sizes.items() if not specs[i].on_host and size < SMALL_BYTES}
        self._shared, self._shared_bytes = _offsets(small if len(small) > 1 else {})
        self._alone = [i for i in sizes if i not in self._in_frame and i not in self._shared]

    def pack(self, tensors: Sequence[torch.Tensor], body: memoryview, device: Any) -> list[torch.Tensor]:
        """Copy the host tensors into the frame's body, and return the device messages."""
        for index in self._in_frame:
            self._in_body(index, body).copy_(tensors[index].detach())
        messages = [_bytes_of(tensors[index], self._specs[index]).to(device) for index in self._alone]
        if self._shared:
            messages.append(torch.empty(self._shared_bytes, dtype=torch.uint8, device=device))
            for index in self._shared:
                self._in_shared(index, messages[-1]).copy_(_bytes_of(tensors[index], self._specs[index]))
        return messages

    def allocate(self, body: memoryview, device: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The message's tensors, and the buffers in which to receive its device messages."""
        tensors = [
            self._in_body(index, body)
            if index in self._in_frame
            else torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device="cpu" if spec.on_host else device)
            for index, (spec, strides) in enumerate(zip(self._specs, self._strides))
        ]
        buffers = [_bytes_of(tensors[index], self._specs[index]) for index in self._alone]
        if self._shared:
            buffers.append(torch.empty(self._shared_bytes, dtype=torch.uint8, device=device))
        return tensors, buffers

    def unpack(self, tensors: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor]) -> None:
        """Once the buffers are filled, give each tensor its part of the shared one."""
        for index in self._shared:
            _bytes_of(tensors[index], self._specs[index]).copy_(self._in_shared(index, buffers[-1]))

    def _in_body(self, index: int, body: memoryview) -> torch.Tensor:
        # Not a view of one frame tensor: views share a version counter, so one in-place change would taint them all.
        spec = self._specs[index]
        flat = torch.frombuffer(body, dtype=spec.dtype, count=math.prod(spec.shape), offset=self._in_frame[index])
        return flat.as_strided_(spec.shape, self._strides[index])

    def _in_shared(self, index: int, shared: torch.Tensor) -> torch.Tensor:
        return shared.narrow(0, self._shared[index], self._sizes[index])
