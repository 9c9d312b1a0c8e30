"""The start-up check of the pipeline patches that change what ranks send."""

from __future__ import annotations

from typing import Any, Callable

import torch.distributed as dist

from ...peers.agreement import Agreement
from ...registry import Edits


def agree_at_start(
    edits: Edits, patch_id: str, protocol: int, then: Callable[[Any], object] = lambda engine: None
) -> Callable[[Any], None]:
    """Check the peers as each pipeline engine is built, and `then` set it up.

    Returns a function that does both for an engine that was built before the patch, and nothing for the others.
    """
    from deepspeed.runtime.pipe.engine import PipelineEngine

    mark = f"_gradfix_agreed_{patch_id}"

    def post() -> Agreement:
        # Ranks that differ in any other patch would train different models without a word.
        return Agreement(patch_id, f"protocol {protocol} with {', '.join(sorted(edits.applied()))}")

    def set_up(engine: Any) -> None:
        then(engine)
        setattr(engine, mark, True)

    def initialise(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        agreement = post()
        original(engine, *args, **kwargs)
        # DeepSpeed has just summed over these ranks. Other replicas may still be loading their weights.
        met = dist.get_process_group_ranks(engine.grid.get_model_parallel_group())
        agreement.require(met).wait("build its pipeline engine").check()
        set_up(engine)

    def ensure_ready(engine: Any) -> None:
        if mark not in vars(engine):
            post().wait("reach its first step with the patch").check()
            set_up(engine)

    edits.wrap(PipelineEngine, "__init__", initialise)
    return ensure_ready
