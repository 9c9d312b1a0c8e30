"""Tell from its modules whether a `megatron.core` has a feature at all. Megatron-DeepSpeed's copy lacks most."""

from __future__ import annotations

import importlib.util

from ...registry import NotNeeded


def expect_module(name: str) -> None:
    """`name` is relative to `megatron.core`."""
    path = "megatron.core"
    for part in name.split("."):
        path += f".{part}"
        if importlib.util.find_spec(path) is None:
            raise NotNeeded(f"this megatron.core has no `{name}`, where the fault lies")
