"""Follow a file or a command's options to the config that DeepSpeed will get."""

from __future__ import annotations

import importlib.util
import os
import re
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from _ds_gradfix_boot.config_watch import keys_meant_for_us

from ..errors import SettingsError
from .config_file import is_yaml, parse_json, parse_yaml, read_text

Settings = Mapping[str, Any]
_CONFIG_OPTIONS = ("deepspeed_config", "deepspeed-config", "deepspeed", "config_file", "config-file")
_NEOX_KEYS = {"pipe_parallel_size", "model_parallel_size", "zero_optimization"}
_SWIFT_PRESET = re.compile(r"zero[0-3]|zero[23]_offload")


class JobConfig(NamedTuple):
    path: Path  # what the user named
    values: Settings
    flag_file: Path | None = None  # where the user can add the flag, if anywhere
    is_accelerate: bool = False


def in_file(path: Path, options: Settings) -> JobConfig:
    """`options` are the command's, which go before the file's own settings."""
    config = _in_file(path, options)
    if config is None:
        raise SettingsError(
            f"{path}: this YAML file has no deepspeed_config section and no deepspeed key; "
            "name the DeepSpeed config itself, or put the job's command after --"
        )
    return config


def among(paths: Sequence[Path], options: Settings) -> JobConfig | None:
    return next(filter(None, (_in_file(path, options) for path in paths if os.path.isfile(path))), None)


def named_by(options: Settings) -> JobConfig | None:
    named = next((options[name] for name in _CONFIG_OPTIONS if isinstance(options.get(name), str)), None)
    if named is None:
        return None
    if named.lstrip().startswith("{") or _is_preset(named):
        return _of_trainer(Path("--deepspeed"), {**options, "deepspeed": named})
    return in_file(Path(named), options)


def of_neox(paths: Sequence[Path]) -> JobConfig:
    settings = {str(key).replace("-", "_"): value for path in paths for key, value in _yaml_in(path).items()}
    for key in keys_meant_for_us(settings):
        raise SettingsError(f"{paths[0]}: {key} belongs under deepspeed_extra_args; gpt-neox rejects it at the top")
    half = {"fp16": "fp16", "bfloat16": "bf16"}.get(str(settings.get("precision")))
    if half is not None:
        settings[half] = {**_mapping(settings.get(half)), "enabled": True}
    if settings.get("gradient_clipping", 1) == 1:  # its own default, which it does not pass on
        settings["gradient_clipping"] = "auto"
    return JobConfig(paths[0], {**settings, **_mapping(settings.get("deepspeed_extra_args"))})


def _in_file(path: Path, options: Settings) -> JobConfig | None:
    text = read_text(path)
    in_yaml = is_yaml(path, text)
    document = _mapping(parse_yaml(path, text)) if in_yaml else parse_json(path, text)
    if in_yaml and _NEOX_KEYS & {str(key).replace("-", "_") for key in document}:
        return of_neox([path])
    if in_yaml and _mapping(document.get("deepspeed_config")):
        config = _of_accelerate(path, document)
        return config._replace(values=_without_auto(config.values, options))
    if isinstance(document.get("deepspeed"), (str, dict)):
        for key in keys_meant_for_us(document):
            raise SettingsError(f"{path}: {key} belongs in the DeepSpeed config that this file names")
        return _of_trainer(path, {**document, **options, "deepspeed": document["deepspeed"]})
    return None if in_yaml else JobConfig(path, _without_auto(document, options), path)


def _of_trainer(path: Path, settings: Settings) -> JobConfig:
    """`settings` are the arguments of Hugging Face's Trainer, as the programs that build on it take them."""
    named, flag_file = settings["deepspeed"], None
    if isinstance(named, dict):
        values: Settings = named
    elif named.lstrip().startswith("{"):
        values = parse_json(path, named)
    elif _is_preset(named):
        values = _json_in(_swift_preset(path, named))
    else:
        flag_file = _located(path, "deepspeed", named)
        values = _json_in(flag_file)
    return JobConfig(path, _without_auto(values, settings), flag_file)


def _without_auto(config: Settings, trainer: Settings) -> Settings:
    """Fills in what the Trainer would. Its defaults are left open, since each program has its own."""
    filled = dict(config)
    for key, name in (("gradient_accumulation_steps",) * 2, ("gradient_clipping", "max_grad_norm")):
        if config.get(key) == "auto" and trainer.get(name) is not None:
            filled[key] = trainer[name]
    for half in ("fp16", "bf16"):
        if _mapping(config.get(half)).get("enabled") == "auto" and str(trainer.get(half)).lower() in ("true", "false"):
            filled[half] = {**config[half], "enabled": trainer[half]}
    return filled


def _is_preset(named: str) -> bool:
    return bool(_SWIFT_PRESET.fullmatch(named)) and not os.path.isfile(named)


def _swift_preset(path: Path, name: str) -> Path:
    package = importlib.util.find_spec("swift")
    folders = (package and package.submodule_search_locations) or ()
    for found in (file for folder in folders for file in Path(folder).rglob(f"*config/{name}.json")):
        return found
    raise SettingsError(f"{path}: {name} is a config of ms-swift, which is not installed here")


def _of_accelerate(path: Path, document: Settings) -> JobConfig:
    options = document["deepspeed_config"]
    for key in keys_meant_for_us(document):
        raise SettingsError(f"{path}: {key} belongs under deepspeed_config; accelerate rejects it at the top")
    flag = {key: options[key] for key in keys_meant_for_us(options)}
    named = options.get("deepspeed_config_file")
    if named not in (None, "none"):
        return JobConfig(path, {**flag, **_json_in(_located(path, "deepspeed_config_file", named))}, path, True)
    precision = document.get("mixed_precision", "auto")
    values = {
        "zero_optimization": {
            "stage": options.get("zero_stage", 2),
            "offload_optimizer": {"device": options.get("offload_optimizer_device")},
            "offload_param": {"device": options.get("offload_param_device")},
        },
        **{key: options.get(key, "auto") for key in ("gradient_accumulation_steps", "gradient_clipping")},
        **{name: {"enabled": "auto" if precision == "auto" else precision == name} for name in ("fp16", "bf16")},
    }
    return JobConfig(path, {**flag, **values}, path, True)


def _located(path: Path, key: str, named: Any) -> Path:
    """A trainer looks in the folder that it is started from, which need not be this one."""
    if not isinstance(named, str):
        raise SettingsError(f"{path}: {key} must be a path, not a {type(named).__name__}")
    for candidate in (Path(os.path.expanduser(named)), *(folder / named for folder in path.absolute().parents)):
        if os.path.isfile(candidate):
            return candidate
    raise SettingsError(f"{path}: its {key}, {named:.200}, does not exist")


def _json_in(path: Path) -> Settings:
    return parse_json(path, read_text(path))


def _yaml_in(path: Path) -> Settings:
    return _mapping(parse_yaml(path, read_text(path)))


def _mapping(value: Any) -> Settings:
    return value if isinstance(value, dict) else {}
