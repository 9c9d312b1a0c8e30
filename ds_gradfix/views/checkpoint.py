"""The parts of DeepSpeed's engine that save and load it."""

from __future__ import annotations

from typing import Any, Protocol

from .engine import Engine


class SavedEngine(Engine, Protocol):
    checkpoint_engine: Any
    has_moe_layers: bool
    seq_dp_world_size: int
    loaded_checkpoint_dp_world_size: int | None

    def load_universal_checkpoint(self) -> bool: ...
    def _get_optimizer_ckpt_name(self, folder: str, tag: str, expert_rank: int) -> str: ...
    def _load_zero_checkpoint(self, folder: str, tag: str, load_optimizer_states: bool = True) -> bool: ...


def restores_optimizer(options: dict[str, Any]) -> bool:
    """For the arguments of a load, by name."""
    return bool(options.get("load_optimizer_states", True)) and not options.get("load_module_only")
