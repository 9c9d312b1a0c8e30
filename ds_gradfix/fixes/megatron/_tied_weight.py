"""This rank's copy of the tied word embedding, and a check that all stages treat theirs alike."""

from __future__ import annotations

import enum
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...errors import PeerError
from ...registry import Edits
from ...registry.shape import parameters
from ._peers import Peers
from ._targets import core, expect_leading, groups_of_schedule, is_capturing, pipeline_groups

Function = Callable[..., Any]


class Copy(enum.IntEnum):
    ELSEWHERE = 0  # this stage is outside the embedding group
    UNTIED = 1
    FROZEN = 2
    FROZEN_LATE = 3  # after it got its gradient buffer
    TRAINABLE = 4
    UNUSED = 5  # trainable, but this step gave it no gradient tensor


_WORDS = {
    Copy.UNTIED: "not tied",
    Copy.FROZEN: "frozen",
    Copy.FROZEN_LATE: "frozen only after it got a gradient buffer",
    Copy.TRAINABLE: "trainable",
    Copy.UNUSED: "trainable",
}


def has_gradient(weight: Any) -> bool:
    return hasattr(weight, "main_grad") or hasattr(weight, "fsdp_managed_main_grad") or weight.grad is not None


def local_copy(model: list[Any], config: Any, pipeline: Any, embedding_group: Any = None) -> tuple[Copy, Any]:
    group = core("parallel_state")._EMBEDDING_GROUP if embedding_group is None else embedding_group
    if group is None or dist.get_world_size(group) <= 1:
        return Copy.ELSEWHERE, None
    stage, predicts_ahead = dist.get_rank(pipeline), getattr(config, "mtp_num_layers", None)
    in_last_chunk = stage > 0 and (predicts_ahead or stage == dist.get_world_size(pipeline) - 1)
    chunk = core("utils").get_attr_wrapped_model(
        model[-1 if in_last_chunk else 0], "pre_process", return_model_obj=True
    )
    is_tied = chunk.share_embeddings_and_output_weights or predicts_ahead
    weight = chunk.shared_embedding_or_output_weight() if is_tied else None
    if weight is None:
        return Copy.UNTIED, None
    if not weight.requires_grad:
        return Copy.FROZEN_LATE if has_gradient(weight) else Copy.FROZEN, weight
    return Copy.TRAINABLE if has_gradient(weight) else Copy.UNUSED, weight


def _refuse_disagreement(copies: list[Copy]) -> None:
    stages: dict[str, list[str]] = {}
    for stage, copy in enumerate(copies):
        if copy is not Copy.ELSEWHERE:
            stages.setdefault(_WORDS[copy], []).append(str(stage))
    if len(stages) > 1:
        found = " and ".join(f"{word} on pipeline stage {', '.join(numbers)}" for word, numbers in stages.items())
        raise PeerError(
            f"the tied word embedding is {found}. Its copies are one parameter: give the first stage's "
            "embedding.word_embeddings.weight and the last stage's output_layer.weight the same requires_grad, "
            "and every stage the same share_embeddings_and_output_weights."
        )


class TiedCheck:
    def __init__(self, patch_id: str) -> None:
        self._peers = Peers(patch_id, protocol=1)
        self._untied_models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._parameters: list[str] = []

    def install(self, edits: Edits) -> None:
        finalize = core("distributed.finalize_model_grads")
        # The outer function where there is one, so that the check comes before megatron-frozen-tied skips anything.
        name = "_allreduce_embedding_grads"
        name = name if hasattr(finalize, name) else "_allreduce_word_embedding_grads"
        self._parameters = parameters(expect_leading(finalize, name, ["model", "config"]))
        edits.wrap(finalize, name, self._reduce)
        for kind in ("with", "without"):
            edits.wrap(
                core("pipeline_parallel.schedules"), f"forward_backward_pipelining_{kind}_interleaving", self._post
            )

    def _post(self, original: Function, **options: Any) -> Any:
        for group in groups_of_schedule(options):
            self._peers.post(group)
        return original(**options)

    def _reduce(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._parameters, args), **kwargs)
        model = arguments["model"]
        if model[0] not in self._untied_models and not is_capturing():
            groups = [group for group in pipeline_groups(arguments.get("pp_group")) if dist.get_world_size(group) > 1]
            copies = [copy for group in groups for copy in self._compare(arguments, group)]
            if len(groups) <= 1 and max(copies, default=Copy.UNTIED) <= Copy.UNTIED:
                self._untied_models.add(model[0])
        return original(*args, **kwargs)

    def _compare(self, arguments: dict[str, Any], pipeline: Any) -> list[Copy]:
        self._peers.confirm(pipeline)
        mine, weight = local_copy(arguments["model"], arguments["config"], pipeline, arguments.get("embd_group"))
        device = "cpu" if dist.get_backend(pipeline) == "gloo" else torch.cuda.current_device()
        codes = torch.zeros(dist.get_world_size(pipeline), dtype=torch.int32, device=device)
        codes[dist.get_rank(pipeline)] = int(mine)
        dist.all_reduce(codes, group=pipeline)
        copies = [Copy(code) for code in codes.tolist()]
        _refuse_disagreement(copies)
        if mine is Copy.UNUSED and Copy.TRAINABLE in copies:
            weight.grad = torch.zeros_like(weight)
        return copies
