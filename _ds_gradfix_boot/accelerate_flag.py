"""Carry the flag from an accelerate YAML file to the job. `accelerate launch` drops settings that it does not know."""

from __future__ import annotations

import functools
import json
import sys
from typing import Any

from .config_watch import CARRIER, keys_meant_for_us


def install() -> None:
    module: Any = sys.modules["accelerate.utils.launch"]
    prepare = getattr(module, "prepare_deepspeed_cmd_env", None)
    if prepare is None or getattr(prepare, "_carries_gradfix", False):
        return

    @functools.wraps(prepare)
    def prepare_and_carry(args: Any, *more: Any, **kwargs: Any) -> Any:
        command, environment = prepare(args, *more, **kwargs)
        names = str(getattr(args, "deepspeed_fields_from_accelerate_config", "")).split(",")
        if flag := {key: getattr(args, key) for key in keys_meant_for_us(names) if hasattr(args, key)}:
            # In hex, since values with spaces are not passed on to other hosts, and a shell would eat the quotes.
            environment[CARRIER] = json.dumps(flag, default=str).encode().hex()
        return command, environment

    prepare_and_carry._carries_gradfix = True  # type: ignore[attr-defined]
    # `accelerate.utils` has its own name for it, if accelerate was imported before us.
    for holder in (module, sys.modules.get("accelerate.utils")):
        if getattr(holder, "prepare_deepspeed_cmd_env", None) is prepare:
            vars(holder)["prepare_deepspeed_cmd_env"] = prepare_and_carry
