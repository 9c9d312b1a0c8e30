"""Restore a model's buffers, such as the statistics of batch norm, from a universal checkpoint."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from . import seams


def _probe() -> None:
    if "_load_universal_checkpoint_buffers" in seams.LOAD_MODEL.words():
        raise NotNeeded("a universal load restores the buffers")
    seams.LOAD_MODEL.expect(uses=["load_universal_checkpoint", "load_module_state_dict"])


def _restore_buffers(original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
    path, client_state = original(engine, *args, **kwargs)
    if path is None or not engine.load_universal_checkpoint() or not (names := engine._get_buffer_names()):
        return path, client_state
    saved, buffers = (
        engine.checkpoint_engine.load(path, map_location="cpu")["module"] or {},
        dict(engine.module.named_buffers()),
    )
    for name in buffers.keys() & saved.keys() & set(names):
        buffer = buffers[name].detach()
        if buffer.shape == saved[name].shape and not buffer.equal(values := saved[name].to(buffer)):
            PATCH.changed_results(on_every_rank=False)
            buffer.copy_(values)
    return path, client_state


PATCH = Patch(
    id="engine-universal-buffers",
    fault="a universal checkpoint is loaded without the model's buffers",
    affected="<0.20.2",
    silent=True,
    changes_numbers="the model's buffers are restored from a universal checkpoint",
    only_if="the script loads a universal checkpoint of a model with buffers that change, as batch norm's do",
    probe=_probe,
    handlers=(Handler(seams.LOAD_MODEL, _restore_buffers),),
)
