"""Keep alive the autograd nodes on which ZeRO hangs its gradient hooks under torch 2.0."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch, shape
from .. import TORCH


def _holding_the_node(original: Callable[..., Any], param: Any, hook: Any) -> Any:
    node = param.view_as(param).grad_fn.next_functions[0][0]
    handle = original(param, hook)
    handle.gradfix_node = node  # the optimizer keeps the handle for as long as it wants the hook
    return handle


def install(edits: Edits) -> None:
    from deepspeed.utils import torch as torch_support

    shape.expect(torch_support, "register_grad_hook", uses=["next_functions"], takes=["param", "hook"])
    edits.wrap(torch_support, "register_grad_hook", _holding_the_node)


PATCH = Patch(
    id="zero-lost-hooks",
    fault="under torch 2.0, ZeRO's gradient hooks never run, so gradients are not reduced or offloaded",
    affected=">=0.16.3",
    only_with=((TORCH, "<2.1"),),
    install=install,
    silent=True,
    changes_numbers="ZeRO's gradient hooks now run, so gradients are reduced and offloaded",
    configs=({"zero_stage": (2, 3)},),
    only_if="the job has several ranks, or offloads the optimizer",
)
