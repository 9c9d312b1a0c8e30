"""With DS_GRADFIX_CHECK, hand each engine and Megatron optimizer to the check as soon as it is built."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import _ds_gradfix_boot


def watch_deepspeed() -> None:
    _after(sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine, "__init__", _engine_built)


def watch_megatron() -> None:
    _after(sys.modules["megatron.core.optimizer"], "get_megatron_optimizer", _optimizer_built)


def _engine_built(_: None, engine: Any, *args: Any, **kwargs: Any) -> None:
    _checks().engine_built(engine)


def _optimizer_built(optimizer: Any, config: Any = None, model_chunks: Any = None, *args: Any, **kwargs: Any) -> None:
    _checks().optimizer_built(model_chunks, optimizer)


def _checks() -> Any:
    """A check must judge the job as it is. So if nothing has loaded ds_gradfix by now, the patches stay off."""
    _ds_gradfix_boot.loaded_to_check = "ds_gradfix" not in sys.modules
    return _ds_gradfix_boot.load("ds_gradfix.activation").CHECKS


def _after(owner: Any, name: str, then: Callable[..., None]) -> None:
    original = getattr(owner, name)
    if getattr(original, "_watches_for_check", False):
        return

    @functools.wraps(original)
    def build_and_check(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        then(result, *args, **kwargs)
        return result

    build_and_check._watches_for_check = True  # type: ignore[attr-defined]
    setattr(owner, name, build_and_check)
