"""Do not sum the gradients of a tied embedding that is frozen and has none."""

from __future__ import annotations

from typing import Any, Callable

from ...registry import Edits, Patch


def _skip_frozen(original: Callable[..., Any], model: Any, config: Any) -> Any:
    from ._targets import pipeline_groups
    from ._tied_weight import has_gradient, local_copy

    _, weight = local_copy(model, config, pipeline_groups()[0])
    return original(model, config) if weight is None or has_gradient(weight) else None


def install(edits: Edits) -> None:
    from ._targets import core, expect_leading

    finalize, name = core("distributed.finalize_model_grads"), "_allreduce_word_embedding_grads"
    expect_leading(finalize, name, ["model", "config"], uses=["shared_embedding_or_output_weight", "all_reduce"])
    edits.wrap(finalize, name, _skip_frozen)


PATCH = Patch(
    id="megatron-frozen-tied",
    fault="finalize_model_grads crashes on a tied embedding that is frozen",
    affected="<0.13",
    fixed_in="0.13.0",
    install=install,
    requires=("megatron-tied-disagreement",),  # or a stage that skips the sum could leave another waiting in it
    only_if="the embedding is tied across pipeline stages, and frozen",
)
