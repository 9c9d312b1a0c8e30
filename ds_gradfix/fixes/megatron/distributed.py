"""What the patches of DDP and of the gradients' last reductions have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from ...registry import Handler, Original
from . import seams
from .features import expect_module

if TYPE_CHECKING:
    from torch import nn

    from ...views.megatron import ModelConfig


def expect_distributed_package() -> None:
    expect_module("distributed")


def expect_ddp() -> None:
    expect_distributed_package()
    seams.BUILD_DDP.expect(takes=["config", "module"])


def before_ddp(prepare: Callable[[ModelConfig, nn.Module], None]) -> Handler:
    """The last moment to mark parameters: the script has finished with the model, and no optimizer has read them."""

    def build(original: Original, *args: Any, **kwargs: Any) -> None:
        arguments = seams.BUILD_DDP.by_name(args, kwargs)
        prepare(arguments["config"], arguments["module"])
        original(*args, **kwargs)

    return Handler(seams.BUILD_DDP, build)
