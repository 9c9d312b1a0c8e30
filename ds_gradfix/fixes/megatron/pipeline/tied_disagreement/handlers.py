"""Compare the stages' copies of the tied word embedding before their gradients are summed."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .....errors import PeerError
from .....peers.hosts import host_group
from .....registry import Field, Original
from .....views.cuda import is_capturing
from .....views.megatron import pipeline_groups
from ... import seams
from ...peers import confirm_peers
from ..tied_weight import Copy, local_copy
from . import PATCH

_IS_UNTIED = Field(PATCH.id, lambda first_chunk: False)
_WORDS = {
    Copy.UNTIED: "not tied",
    Copy.FROZEN: "frozen",
    Copy.FROZEN_LATE: "frozen only after it got a gradient buffer",
    Copy.TRAINABLE: "trainable",
    Copy.UNUSED: "trainable",
}


def compare_copies(original: Original, *args: Any, **kwargs: Any) -> Any:
    arguments = seams.SUM_TIED.by_name(args, kwargs)
    first_chunk = arguments["model"][0]
    if not _IS_UNTIED.of(first_chunk) and not is_capturing():
        groups = [group for group in pipeline_groups(arguments.get("pp_group")) if dist.get_world_size(group) > 1]
        copies = [copy for group in groups for copy in _compare(arguments, group)]
        _IS_UNTIED.set(first_chunk, len(groups) <= 1 and max(copies, default=Copy.UNTIED) <= Copy.UNTIED)
    return original(*args, **kwargs)


def _compare(arguments: dict[str, Any], pipeline: dist.ProcessGroup) -> list[Copy]:
    confirm_peers(pipeline)
    mine, weight = local_copy(arguments["model"], arguments["config"], pipeline, arguments.get("embd_group"))
    device = torch.device("cpu" if dist.get_backend(pipeline) == "gloo" else "cuda")
    copies = [Copy(code) for (code,) in host_group(PATCH.id, pipeline, device).gather([int(mine)])]
    _refuse_disagreement(copies)
    if weight is not None and mine is Copy.UNUSED and Copy.TRAINABLE in copies:
        weight.grad = torch.zeros_like(weight)
        PATCH.acted()
    return copies


def _refuse_disagreement(copies: list[Copy]) -> None:
    stages: dict[str, list[str]] = {}
    for stage, copy in enumerate(copies):
        if copy is not Copy.ELSEWHERE:
            stages.setdefault(_WORDS[copy], []).append(str(stage))
    if len(stages) > 1:
        found = " and ".join(f"{word} on pipeline stage {', '.join(numbers)}" for word, numbers in stages.items())
        PATCH.acted()
        raise PeerError(
            f"the tied word embedding is {found}. Its copies are one parameter: give the first stage's "
            "embedding.word_embeddings.weight and the last stage's output_layer.weight the same requires_grad, "
            "and every stage the same share_embeddings_and_output_weights."
        )
