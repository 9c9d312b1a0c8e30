"""Tell the optimizer that the copy of the word embedding on multi-token prediction's stage is an embedding."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from .. import seams
from ..features import expect_module

_MARK = "is_embedding_or_output_parameter"


def _probe() -> None:
    expect_module("transformer.multi_token_prediction")
    seams.SET_UP_EMBEDDINGS.expect(uses=[_MARK, "pre_process"])
    operands = seams.SET_UP_EMBEDDINGS.operands()
    if "mtp_process" in operands[: operands.index(_MARK)]:
        raise NotNeeded("the copy on multi-token prediction's stage is marked")


def _mark_the_copy(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, "mtp_process", False) and not model.pre_process and hasattr(model, "embedding"):
        setattr(model.embedding.word_embeddings.weight, _MARK, True)
        PATCH.acted()  # whether the results change depends on an optimizer that does not exist yet
    return original(model, *args, **kwargs)


PATCH = Patch(
    id="megatron-mtp-embedding-copy",
    fault="under Muon or decoupled_lr, multi-token prediction's copy of the embedding drifts from the first stage's",
    affected=">=0.12,<0.18.0",
    silent=True,
    configs=({"multi_token": (True,), "pipeline_stages": (2, 3), "embeddings_apart": (True,)},),
    probe=_probe,
    handlers=(Handler(seams.SET_UP_EMBEDDINGS, _mark_the_copy),),
)
