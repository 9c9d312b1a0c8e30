"""Do not sum the gradients of a tied embedding that is frozen and has none."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.megatron import ParallelConfig, pipeline_groups
from .. import seams
from ..distributed import expect_distributed_package
from .tied_weight import has_gradient, local_copy


def _probe() -> None:
    expect_distributed_package()
    if seams.SUM_TIED.compares_with_none("grad"):
        raise NotNeeded("the sum is already skipped for a weight without a gradient")
    seams.SUM_TIED.expect(
        starts_with=["model", "config"], uses=["shared_embedding_or_output_weight", "all_reduce"], lacks=["pp_group"]
    )


def _skip_frozen(original: Original, model: list[Any], config: ParallelConfig) -> Any:
    _, weight = local_copy(model, config, pipeline_groups()[0])
    if weight is None or has_gradient(weight):
        return original(model, config)
    PATCH.acted()
    return None


PATCH = Patch(
    id="megatron-frozen-tied",
    fault="finalize_model_grads crashes on a tied embedding that is frozen",
    affected="<0.13.0",
    requires=("megatron-tied-disagreement",),  # or a stage that skips the sum could leave another waiting in it
    configs=(
        {"pipeline_stages": (2, 3), "tied_embedding": (True,)},
        {"pipeline_stages": (2, 3), "multi_token": (True,)},
    ),
    only_if="the embedding is tied across pipeline stages, and frozen",
    probe=_probe,
    handlers=(Handler(seams.SUM_TIED, _skip_frozen),),
)
