"""Train a selectively recomputed module, such as a layer norm, when everything before it is frozen."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, NotNeeded, Patch

_DISCARD = "discard_output_and_register_recompute"


def _run_plainly_if_needed(original: Callable[..., Any], self: Any, run_function: Any, *inputs: Any) -> Any:
    from ._recompute import drops_out_of_graph

    self._gradfix_ran_plainly = drops_out_of_graph(inputs)
    return run_function(*inputs) if self._gradfix_ran_plainly else original(self, run_function, *inputs)


def _keep_plain_output(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    return None if getattr(self, "_gradfix_ran_plainly", False) else original(self, *args, **kwargs)


def install(edits: Edits) -> None:
    from ...registry.shape import expect, words
    from ._targets import core, expect_leading

    kind = getattr(core("tensor_parallel.random"), "CheckpointWithoutOutput", None)
    if kind is None:
        raise NotNeeded("there is no CheckpointWithoutOutput")
    if "requires_grad" in words(expect_leading(kind, "checkpoint", ["self", "run_function"])):
        raise NotNeeded("CheckpointWithoutOutput.checkpoint already tests requires_grad")
    expect(kind, _DISCARD, uses=["resize_"])
    edits.wrap(kind, "checkpoint", _run_plainly_if_needed)
    edits.wrap(kind, _DISCARD, _keep_plain_output)


PATCH = Patch(
    id="megatron-frozen-selective-recompute",
    fault="behind a frozen embedding, a selectively recomputed module crashes backward or gets no gradient",
    affected=">=0.12,<0.20",
    fixed_in="0.20.1",
    install=install,
    silent=True,
    changes_numbers="a selectively recomputed module with only frozen layers around it now trains",
    only_if='recompute_modules holds "layernorm", "moe_act" or "mla_up_proj", and the embedding is frozen',
)
