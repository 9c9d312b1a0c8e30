"""Read a DeepSpeed config as people save it, or an accelerate YAML file that leads to one."""

from __future__ import annotations

import io
import json
import os
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from _ds_gradfix_boot.config_watch import keys_meant_for_us

from ..errors import SettingsError

MAX_BYTES = 1 << 20
MAX_YAML_BYTES = 1 << 16  # PyYAML is slow


class ConfigFile(NamedTuple):
    config: Mapping[str, Any]  # as DeepSpeed will get it
    is_accelerate: bool


def read_config(path: Path) -> ConfigFile:
    text = _read_text(path)
    is_yaml = path.suffix.lower() in (".yaml", ".yml") or "\ncompute_environment:" in f"\n{text}"
    try:
        return ConfigFile(_from_accelerate(path, text) if is_yaml else _parse_config(path, text), is_yaml)
    except RecursionError:
        raise SettingsError(f"{path}: nested too deeply") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SettingsError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_BYTES:
        raise SettingsError(f"{path}: too large for a config; the limit is {MAX_BYTES} bytes")
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    if "\0" in text:
        raise SettingsError(f"{path}: not a text file (it holds a zero byte)")
    if not text.strip():
        raise SettingsError(f"{path}: the file is empty")
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.60} stands twice in one object, which DeepSpeed rejects")
        found[key] = value
    return found


def _parse_config(path: Path, text: str) -> Mapping[str, Any]:
    """Uses hjson, as DeepSpeed does, so that the same files are accepted."""
    import hjson

    try:
        config = hjson.loads(text, object_pairs_hook=_without_repeats)
    except hjson.HjsonDecodeError as error:
        raise SettingsError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}") from None
    except IndexError:  # hjson runs off the end of some files
        raise SettingsError(f"{path}, line {len(text.splitlines())}: the file ends too early") from None
    except (ValueError, OverflowError) as error:  # a repeated key, or a number that Python will not convert
        raise SettingsError(f"{path}: {error}") from None
    if not isinstance(config, dict):
        raise SettingsError(f"{path}, line 1: a DeepSpeed config is an object, not a {type(config).__name__}")
    return config


def _from_accelerate(path: Path, text: str) -> Mapping[str, Any]:
    document = _parse_yaml(path, text)
    options = document.get("deepspeed_config") if isinstance(document, dict) else None
    if not isinstance(options, dict) or not options:
        raise SettingsError(f"{path}: this YAML file has no deepspeed_config section, so it does not use DeepSpeed")
    for key in keys_meant_for_us(document):
        raise SettingsError(f"{path}: {key} belongs under deepspeed_config; accelerate rejects it at the top")
    flag = {key: options[key] for key in keys_meant_for_us(options)}
    named = options.get("deepspeed_config_file")
    if named not in (None, "none"):
        if not isinstance(named, str):
            raise SettingsError(f"{path}: deepspeed_config_file must be a path, not a {type(named).__name__}")
        # accelerate looks in the folder that it is started from, which need not be this one.
        candidates = [Path(os.path.expanduser(named)), *(folder / named for folder in path.absolute().parents)]
        target = next((candidate for candidate in candidates if os.path.isfile(candidate)), None)
        if target is None:
            raise SettingsError(f"{path}: its deepspeed_config_file, {named:.200}, does not exist")
        return {**flag, **_parse_config(target, _read_text(target))}
    precision = document.get("mixed_precision", "auto")
    return {
        **flag,
        "zero_optimization": {
            "stage": options.get("zero_stage", 2),
            "offload_optimizer": {"device": options.get("offload_optimizer_device")},
            "offload_param": {"device": options.get("offload_param_device")},
        },
        **{key: options.get(key, "auto") for key in ("gradient_accumulation_steps", "gradient_clipping")},
        **{name: {"enabled": "auto" if precision == "auto" else precision == name} for name in ("fp16", "bf16")},
    }


def _parse_yaml(path: Path, text: str) -> Any:
    try:
        import yaml
    except ImportError:
        raise SettingsError(f"{path}: reading YAML needs PyYAML; or name the DeepSpeed config itself") from None
    if len(text) > MAX_YAML_BYTES:
        raise SettingsError(f"{path}: too large for an accelerate config; the limit is {MAX_YAML_BYTES} bytes")
    try:
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        raise SettingsError(f"{path}, line {mark.line + 1}, column {mark.column + 1}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise SettingsError(f"{path}: {error}") from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:  # from PyYAML's conversion of a value
        raise SettingsError(f"{path}: a date, number or tagged value is not valid: {error}") from None
