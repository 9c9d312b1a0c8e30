"""Give way before the job runs out of memory."""

from __future__ import annotations

import psutil
import torch

from ..ledger.doubts import Failure

TOO_LITTLE = "there is too little memory for it; use a smaller micro-batch for a deep check"
_RESERVE = 0.05  # of the device's memory: a backward pass that runs out cannot be tried again
_BETWEEN_LOOKS = 2**26  # bytes
_WORK_SPACE = 16  # bytes for each element of an operation: fp32 copies and tangents, of inputs and results


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or "can't allocate memory" in str(error)


def free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        host = psutil.virtual_memory()
        return host.available, host.total
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total


class Headroom:
    def __init__(self, device: torch.device) -> None:
        self._device, self._since_last_look = device, _BETWEEN_LOOKS

    def ask_for(self, elements: int) -> None:
        """Raises `Failure` unless there is room to repeat an operation of that size."""
        wanted = _WORK_SPACE * elements
        self._since_last_look += wanted
        if self._since_last_look >= _BETWEEN_LOOKS:
            self._since_last_look = 0
            free, total = free_and_total(self._device)
            if free < wanted + _RESERVE * total:
                raise Failure(TOO_LITTLE)
