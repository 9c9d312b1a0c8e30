"""Train the layers under activation recomputation when everything before them is frozen."""

from __future__ import annotations

import sys
from typing import Any, Callable

from ...registry import Edits, Patch

_TRANSFORMER_ENGINE = "extensions.transformer_engine"


def _keeping_graph(settings: int) -> Callable[..., Any]:
    """A handler for a checkpoint that takes the function, this many settings, and then the function's inputs."""
    from ._recompute import checkpoint_in_graph

    def handler(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) <= settings:  # called by keyword, so without inputs
            return original(*args, **kwargs)

        def checkpoint(function: Any, *inputs: Any, **options: Any) -> Any:
            return original(function, *args[1 : 1 + settings], *inputs, **options)

        return checkpoint_in_graph(checkpoint, args[0], args[1 + settings :], **kwargs)

    return handler


def install(edits: Edits) -> None:
    import contextlib

    from ._targets import core, expect_leading

    random = core("tensor_parallel.random")
    expect_leading(random, "checkpoint", ["function", "distribute_saved_activations"], uses=["CheckpointFunction"])
    edits.wrap(random, "checkpoint", _keeping_graph(settings=1))

    with contextlib.suppress(ImportError):  # older releases import it only with Transformer Engine installed
        core(_TRANSFORMER_ENGINE)
    extension = sys.modules.get(f"megatron.core.{_TRANSFORMER_ENGINE}")
    if hasattr(extension, "te_checkpoint"):
        settings = ["distribute_saved_activations", "get_rng_state_tracker", "tp_group"]
        expect_leading(extension, "te_checkpoint", ["forward_func", *settings])
        edits.wrap(extension, "te_checkpoint", _keeping_graph(len(settings)))


PATCH = Patch(
    id="megatron-frozen-recompute",
    fault="behind a frozen embedding, recomputed layers get no gradient",
    affected="",
    install=install,
    silent=True,
    changes_numbers="recomputed layers behind a frozen embedding now train; before, they got no gradient",
    only_if='recompute_granularity is "full" and the embedding is frozen, as with LoRA',
)
