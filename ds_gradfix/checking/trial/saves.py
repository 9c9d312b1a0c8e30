"""Keep a trial from writing checkpoints, and from harming those that the user has."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from typing import Any, Callable, Iterator

from _ds_gradfix_boot.import_hook import when_imported

from ...registry import Edits

# By module. These are left out once training has begun, so that a job that saves at every step can still be checked.
_SAVERS = {
    "deepspeed.runtime.engine": ("DeepSpeedEngine.save_checkpoint", "DeepSpeedEngine.save_16bit_model"),
    "transformers.trainer": (
        "Trainer._save_checkpoint",
        "Trainer.save_model",
        "Trainer.save_state",
        "Trainer.push_to_hub",
    ),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "peft.peft_model": ("PeftModel.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save_state", "Accelerator.save_model"),
    "megatron.core.dist_checkpointing.serialization": ("save",),
    "megatron.training.checkpointing": ("save_checkpoint",),
    "torch.distributed.checkpoint.state_dict_saver": ("save",),
}
# These write in native code, unseen by Python's audit events. Each has the target second, under this name.
_WRITERS = {"torch": ("save", "f"), "safetensors.torch": ("save_file", "filename")}
_CHECKPOINT = re.compile(
    r"\.(pt|pth|bin|ckpt|safetensors|distcp|pkl|npz|npy|h5)(\.\w+)?$|^latest$|(checkpoint|ckpt)[^.]*(\.txt|\.json)?$"
)
_CACHE = re.compile(r"/(\.cache|\.triton|torchinductor[^/]*|__pycache__)/")


def _is_checkpoint(path: str) -> bool:
    return bool(_CHECKPOINT.search(os.path.basename(path))) and not _CACHE.search(os.path.abspath(path))


def _holds_a_checkpoint(path: str) -> bool:
    """Under any name: `torch.save` writes a zip file or a pickle."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(4).startswith((b"PK\x03\x04", b"\x80")) and not _CACHE.search(os.path.abspath(path))
    return False


def _path_in(value: Any) -> str | None:
    return os.fsdecode(value) if isinstance(value, (str, bytes, os.PathLike)) else None


def _files_under(path: str) -> Iterator[str]:
    yield path
    for folder, _, names in os.walk(path):
        yield from (os.path.join(folder, name) for name in names)


class SaveGuard:
    """Before training, a script may write new files, such as caches. `stop` does not return."""

    def __init__(self, started: float, stop: Callable[[str], None], on_skip: Callable[[], None]) -> None:
        self._started, self._stop, self._on_skip = started, stop, on_skip
        self.training_has_begun = False
        self.skipped: list[str] = []

    def install(self, edits: Edits) -> None:
        for module, names in _SAVERS.items():
            for name in names:
                when_imported(
                    module, functools.partial(_wrap, edits, module, name, functools.partial(self._save, name))
                )
        for module, (name, keyword) in _WRITERS.items():
            write = functools.partial(self._write, f"{module}.{name}", keyword)
            when_imported(module, functools.partial(_wrap, edits, module, name, write))
        sys.addaudithook(self._on_event)

    def _skip(self, name: str) -> None:
        if name not in self.skipped:
            self.skipped.append(name)
            self._on_skip()

    def _save(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._skip(name) if self.training_has_begun else original(*args, **kwargs)

    def _write(self, name: str, keyword: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Python has opened a target that is no path, or it is a buffer, as when a tensor is pickled."""
        path = _path_in(args[1] if len(args) > 1 else kwargs.get(keyword))
        if path is not None and (self.training_has_begun or self._is_users(path)):
            return self._skip(name)
        return original(*args, **kwargs)

    def _is_users(self, path: str) -> bool:
        return os.path.isfile(path) and os.path.getmtime(path) < self._started

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR):
                self._about_to_change(args[0], writes=True)
        elif event == "os.rename":
            self._about_to_change(args[0], writes=False)
            self._about_to_change(args[1], writes=True)
        elif event in ("os.remove", "os.truncate", "shutil.rmtree"):
            self._about_to_change(args[0], writes=False)

    def _about_to_change(self, target: Any, writes: bool) -> None:
        path = _path_in(target)
        if path is None:
            return
        is_new_checkpoint = writes and self.training_has_begun and _is_checkpoint(path)
        users = filter(self._is_users, _files_under(path))
        if is_new_checkpoint or any(_is_checkpoint(each) or _holds_a_checkpoint(each) for each in users):
            self._stop(f"the script was stopped as it was about to {'write' if writes else 'remove'} {path}")


def _wrap(edits: Edits, module: str, name: str, handler: Callable[..., Any]) -> None:
    *classes, function = name.split(".")
    owner = functools.reduce(getattr, classes, sys.modules[module])
    if hasattr(owner, function):
        edits.wrap(owner, function, handler)
