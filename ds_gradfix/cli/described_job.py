"""The job that `doctor` is asked about: its config, its arguments, and the frameworks that it uses."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple, Sequence

from ..errors import SettingsError
from ..fixes import DEEPSPEED, FRAMEWORKS, MEGATRON, TORCH, TRAINERS
from ..registry import Framework

_WITH_DEEPSPEED = (TORCH, DEEPSPEED, *TRAINERS)
_CONFIG_OPTIONS = ("--deepspeed_config", "--deepspeed-config", "--deepspeed", "--config_file", "--config-file")


class DescribedJob(NamedTuple):
    frameworks: tuple[Framework, ...] = FRAMEWORKS
    config: Path | None = None
    script: Path | None = None
    megatron_arguments: tuple[str, ...] | None = None


def described_by(words: Sequence[str]) -> DescribedJob:
    """`words` are nothing, the path of a config, or a command with or without its launcher."""
    if not words:
        return DescribedJob()
    at = next((index for index, word in enumerate(words) if word.endswith(".py") and not word.startswith("-")), None)
    if at is None and not words[0].startswith("--"):
        if len(words) > 1:
            raise SettingsError("doctor takes one config, or after -- a .py script and its arguments")
        return DescribedJob(_WITH_DEEPSPEED, Path(words[0]))
    script, arguments = (None, words) if at is None else (Path(words[at]), words[at + 1 :])
    if script is not None and not os.path.isfile(script):
        raise SettingsError(f"{script}: no such script; run doctor in the folder that the job starts in")
    config = _config_named_in(words)
    if config is None:
        return DescribedJob((TORCH, MEGATRON), None, script, tuple(arguments))
    if any(word.startswith("--micro-batch-size") for word in arguments):  # Megatron-DeepSpeed
        return DescribedJob((TORCH, DEEPSPEED, MEGATRON), config, script, tuple(arguments))
    return DescribedJob(_WITH_DEEPSPEED, config, script)


def _config_named_in(words: Sequence[str]) -> Path | None:
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    values = {option: value for option, value in zip(parts, parts[1:]) if not value.startswith("-")}
    return next((Path(values[option]) for option in _CONFIG_OPTIONS if option in values), None)
