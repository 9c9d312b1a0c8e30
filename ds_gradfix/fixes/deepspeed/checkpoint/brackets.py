"""Take a checkpoint's folder and tag as they are. DeepSpeed puts them in a glob, where `run[1]` means `run1`."""

from __future__ import annotations

import glob
from functools import partial
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Seam
from . import seams


def _takes_a_pattern(seam: Seam) -> bool:
    return "glob" in seam.words() and "escape" not in seam.words()


def _probe() -> None:
    if not any(_takes_a_pattern(handler.seam) for handler in PATCH.handlers):
        raise NotNeeded("folders are escaped")
    seams.LIST_MODEL_FILES.expect(starts_with=["self", "checkpoints_path", "tag"])
    seams.LIST_LAYER_FILES.expect(starts_with=["self", "ckpt_dir"])
    seams.LIST_PARTITIONS.expect(starts_with=["checkpoint_dir"])


def _escaped(name: object) -> str:
    escaped = glob.escape(str(name))
    if escaped != str(name):
        PATCH.acted()
    return escaped


def _model_files(original: Original, engine: Any, checkpoints_path: Any, tag: Any) -> Any:
    return original(engine, _escaped(checkpoints_path), _escaped(tag))


def _layer_files(original: Original, module: Any, ckpt_dir: Any, local_layer_idx: int) -> Any:
    return original(module, _escaped(ckpt_dir), local_layer_idx)


def _partitions(original: Original, checkpoint_dir: Any, glob_pattern: str) -> Any:
    return original(_escaped(checkpoint_dir), glob_pattern)


def _where_needed(seam: Seam, handle: Original) -> Handler:
    return Handler(seam, handle, needed=partial(_takes_a_pattern, seam))


PATCH: Patch = Patch(
    id="engine-bracket-in-path",
    fault="a checkpoint's folder or tag with brackets is taken as a pattern, so another checkpoint is loaded, or none",
    silent=True,
    only_if="the path of a checkpoint holds [, * or ?; from 0.20.4, only in a pipeline",
    probe=_probe,
    handlers=(
        _where_needed(seams.LIST_MODEL_FILES, _model_files),
        _where_needed(seams.LIST_LAYER_FILES, _layer_files),
        _where_needed(seams.LIST_PARTITIONS, _partitions),
    ),
)
