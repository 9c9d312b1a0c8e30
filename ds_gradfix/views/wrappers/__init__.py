"""One interface to the wrappers that DeepSpeed puts around an optimizer. Only this package tests for their classes."""

from __future__ import annotations

import functools
from typing import Any

from ..engine import Engine, is_enabled
from ..optimizers import Bf16Optimizer, Fp16Optimizer
from ..stage3 import Stage3
from ..zero import Zero
from .bf16 import Bf16Wrapper
from .half import FusedWrapper, UnfusedWrapper
from .plain import Wrapper
from .stage3 import Stage3Wrapper
from .zero12 import Zero12Wrapper

_KINDS = {kind.class_name: kind for kind in (FusedWrapper, UnfusedWrapper, Bf16Wrapper, Zero12Wrapper, Stage3Wrapper)}


@functools.lru_cache(maxsize=None)
def _kind_of(optimizer_class: Any) -> type[Wrapper]:
    names = (each.__name__ for each in optimizer_class.__mro__ if each.__module__.startswith("deepspeed."))
    return next((_KINDS[name] for name in names if name in _KINDS), Wrapper)


def wrapper_of(optimizer: Any) -> Wrapper:
    """For `engine.optimizer`, whatever that is."""
    return _kind_of(optimizer.__class__)(optimizer)


def _as(optimizer: Any, *kinds: type[Wrapper]) -> Any:
    return optimizer if _kind_of(optimizer.__class__) in kinds else None


def as_fp16_optimizer(optimizer: object) -> Fp16Optimizer | None:
    return _as(optimizer, FusedWrapper, UnfusedWrapper)


def as_bf16_optimizer(optimizer: object) -> Bf16Optimizer | None:
    return _as(optimizer, Bf16Wrapper)


def as_zero12(optimizer: object) -> Zero | None:
    return _as(optimizer, Zero12Wrapper)


def as_stage3(optimizer: object) -> Stage3 | None:
    return _as(optimizer, Stage3Wrapper)


def has_stage3(engine: Engine) -> bool:
    return as_stage3(engine.optimizer) is not None


def scatters_gradients(engine: Engine) -> bool:
    """Whether it has ZeRO-3, and reduces by reduce-scatter."""
    optimizer = as_stage3(engine.optimizer)
    return optimizer is not None and (optimizer.reduce_scatter or not optimizer.contiguous_gradients)


def has_zero12(engine: Engine) -> bool:
    return as_zero12(engine.optimizer) is not None


def has_bf16_optimizer(engine: Engine) -> bool:
    return as_bf16_optimizer(engine.optimizer) is not None


def uses_deepcompile(engine: Engine) -> bool:
    """DeepCompile reduces and sums gradients inside the compiled graph."""
    return is_enabled(engine, "is_deepcompile_enabled", False)


def runs_deepcompile(engine: Engine) -> bool:
    """Later releases may have it in the config and yet fall back."""
    return is_enabled(engine, "is_deepcompile_active", uses_deepcompile(engine))


def uses_mics(engine: Engine) -> bool:
    return getattr(engine._config.zero_config, "mics_shard_size", -1) > 0


def has_known_sums(engine: Engine) -> bool:
    """Whether its wrapper's methods find every gradient. A pipeline runs whole steps by itself, and is left out."""
    wrapper = wrapper_of(engine.optimizer)
    return wrapper.wraps and not (wrapper.own_schedule() or engine.pipeline_parallelism or uses_deepcompile(engine))


def only_infers(engine: Engine) -> bool:
    """A reference or reward model gets an engine too, and under ZeRO-3 a stand-in for its optimizer."""
    inner = wrapper_of(engine.optimizer).inner()
    return inner is None or type(inner).__name__ in ("DummyOptim", "DeepSpeedZeRoOffload")
