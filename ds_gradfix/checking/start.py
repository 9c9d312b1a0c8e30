"""Start a check on what the caller has, unless one is running on it."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from ..errors import SettingsError
from .audit.frameworks import is_engine, roots_of
from .job import Job
from .options import CheckOptions
from .session import Check

_checks: weakref.WeakValueDictionary[int, Check] = weakref.WeakValueDictionary()  # a running one is held by its job


def start(model: Any, optimizer: Any, options: CheckOptions) -> Check:
    job, key = job_of(model, optimizer), _key(model, optimizer)
    check = _checks[key] = _checks[key] if is_running(model, optimizer) else Check(job, options)
    return check


def is_running(model: Any, optimizer: Any) -> bool:
    check = _checks.get(_key(model, optimizer))
    return check is not None and not check.finished


def _key(model: Any, optimizer: Any) -> int:
    return id(model if is_engine(model) else optimizer)


def job_of(model: Any, optimizer: Any) -> Job:
    if is_engine(model):
        if optimizer is not None and not hasattr(optimizer, "step"):
            raise SettingsError(f"the second argument of check() is an optimizer, not {optimizer!r:.80}; name `steps=`")
        from .deepspeed import DeepSpeedJob

        return DeepSpeedJob(model)
    chunks = list(model) if isinstance(model, (list, tuple)) else [model]
    if not (chunks and all(isinstance(each, nn.Module) for each in chunks) and hasattr(optimizer, "get_loss_scale")):
        raise SettingsError(
            "check() takes a DeepSpeed engine, or Megatron-Core's model chunks and their MegatronOptimizer, "
            f"not a {type(model).__name__} and {'no optimizer' if optimizer is None else type(optimizer).__name__}"
        )
    from .megatron import MegatronJob

    return MegatronJob(roots_of(chunks), optimizer)
