"""The job that `doctor` is asked about: its config, its arguments, and the frameworks that it uses."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import NamedTuple, Sequence

from ..activation.megatron_facts import has_megatrons_options
from ..errors import SettingsError
from ..fixes import DEEPSPEED, FRAMEWORKS, MEGATRON, TORCH, TRAINERS
from ..registry import Framework
from . import job_config
from .config_file import YAML_SUFFIXES
from .job_config import JobConfig
from .options import options_in


class DescribedJob(NamedTuple):
    named: tuple[Framework, ...] = ()  # DeepSpeed, Megatron or both; none if the user gave no job
    config: JobConfig | None = None
    script: Path | None = None
    megatron_arguments: tuple[str, ...] | None = None

    @property
    def frameworks(self) -> tuple[Framework, ...]:
        return (TORCH, *self.named, *(() if MEGATRON in self.named else TRAINERS)) if self.named else FRAMEWORKS


def described_by(words: Sequence[str]) -> DescribedJob:
    """`words` are nothing, the path of a config, or a command with or without its launcher."""
    if not words:
        return DescribedJob()
    at = next((index for index, word in enumerate(words) if word.endswith(".py") and not word.startswith("-")), None)
    if at is None and not words[0].startswith("--"):
        if len(words) == 1:
            return DescribedJob((DEEPSPEED,), job_config.in_file(Path(words[0]), {}))
        if words[0].lower().endswith((".json", *YAML_SUFFIXES)):
            raise SettingsError("doctor takes one config, or after -- a command")
    script, arguments = (None, tuple(words)) if at is None else (Path(words[at]), tuple(words[at + 1 :]))
    if script is not None and not os.path.isfile(script):
        raise SettingsError(f"{script}: no such script; run doctor in the folder that the job starts in")
    if script is not None and script.name == "deepy.py":
        return DescribedJob((DEEPSPEED,), job_config.of_neox(_neox_files(arguments)), script)
    options = options_in(words)
    config = job_config.named_by(options)
    if config is not None or "deepspeed" in options:
        if "micro-batch-size" in options:  # Megatron-DeepSpeed
            return DescribedJob((DEEPSPEED, MEGATRON), config, script, arguments)
    elif words[0].startswith("--") or _is_megatrons(script) or (script and has_megatrons_options(arguments)):
        return DescribedJob((MEGATRON,), None, script, arguments)
    files = [Path(word) for word in arguments if word.lower().endswith(YAML_SUFFIXES) and "=" not in word]
    return DescribedJob((DEEPSPEED,), config or job_config.among(files, options), script)


def _is_megatrons(script: Path | None) -> bool:
    return script is not None and (script.name.startswith("pretrain_") or (script.parent / "megatron").is_dir())


def _neox_files(arguments: Sequence[str]) -> list[Path]:
    """gpt-neox's launcher takes a script and then its files, whose folder and `.yml` may be left out."""
    parser = argparse.ArgumentParser(prog="deepy.py", add_help=False, allow_abbrev=False)
    parser.add_argument("script")
    parser.add_argument("--conf_dir", "-d", default="")
    parser.add_argument("files", nargs="+")
    for name in ("--hostfile", "-H", "--wandb_group", "--wandb_run_name", "--wandb_team", "--autotuning"):
        parser.add_argument(name)
    given = parser.parse_known_args(arguments)[0]
    return [Path(given.conf_dir, name if name.endswith((".yml", ".json")) else f"{name}.yml") for name in given.files]
