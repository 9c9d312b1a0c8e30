"""Find code of the script's, or of another package's, where a framework handles gradients."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any, Iterable, Sequence

import torch
from torch.optim import optimizer as torch_optimizers

from ..registry import shape


def is_foreign(function: Any, package: str) -> bool:
    return shape.outsider(function, package) not in (
        None,
        "builtins",
        "_ds_gradfix_boot.check_watch",
        "_ds_gradfix_boot.config_watch",
    )


def replaces_methods(objects: Iterable[Any], package: str) -> bool:
    """Whether any method that the package's classes give these objects is wrapped, overridden or replaced."""
    for each in objects:
        kinds = [kind for kind in type(each).__mro__ if kind.__module__.partition(".")[0] == package]
        names = {name for kind in kinds for name, value in vars(kind).items() if isinstance(value, FunctionType)}
        found = (inspect.getattr_static(each, name) for name in names)
        if any(inspect.isroutine(method) and is_foreign(method, package) for method in found):
            return True
    return False


def has_hooks(optimizers: Iterable[Any], parameters: Iterable[torch.Tensor], package: str) -> bool:
    """Such hooks get at a gradient after autograd has delivered it, and before the optimizer uses it."""
    tables = [
        torch_optimizers._global_optimizer_pre_hooks,
        *(getattr(each, "_optimizer_step_pre_hooks", None) for each in optimizers),
        *(getattr(each, "_post_accumulate_grad_hooks", None) for each in parameters),
    ]
    return any(is_foreign(hook, package) for table in tables if table for hook in table.values())


def has_own_step(optimizers: Sequence[Any], package: str) -> bool:
    """Such an optimizer may deal with gradients that are not finite."""
    steps = (step for each in optimizers for step in (each.step, type(each).step))
    return has_hooks(optimizers, (), package) or any(is_foreign(step, package) for step in steps)
