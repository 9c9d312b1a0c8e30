"""Start a check on what the caller has, unless one that was asked for is running on it."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from torch import nn

from ..errors import SettingsError
from .audit.frameworks import is_engine, roots_of
from .certainty import Standing
from .job import Job
from .listeners import listeners
from .options import CheckOptions
from .session import Check

_checks: weakref.WeakValueDictionary[int, Check] = weakref.WeakValueDictionary()  # a running one is held by its job
_unasked: weakref.WeakSet[Check] = weakref.WeakSet()


def start(
    model: Any,
    optimizer: Any,
    options: CheckOptions,
    standing: Callable[[], Standing] | None = None,
    is_asked_for: bool = True,
) -> Check:
    job, check = job_of(model, optimizer), running_on(model, optimizer)
    if check is not None and is_asked_for and (check in _unasked or options.deep > check.options.deep):
        check.make_way()
    if check is None or check.finished:
        check = _checks[_key(model, optimizer)] = Check(job, options, standing)
        if not is_asked_for:
            _unasked.add(check)
        for listener in listeners:
            listener(check, job_of(model, optimizer))
    return check


def running_on(model: Any, optimizer: Any) -> Check | None:
    check = _checks.get(_key(model, optimizer))
    return None if check is None or check.finished else check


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
