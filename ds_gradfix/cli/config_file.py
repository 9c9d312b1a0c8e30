"""Read JSON and YAML files as people save them."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any, Mapping

from ..errors import SettingsError

MAX_BYTES = 1 << 20
MAX_YAML_BYTES = 1 << 16  # PyYAML is slow
YAML_SUFFIXES = (".yaml", ".yml")


def is_yaml(path: Path, text: str) -> bool:
    return path.suffix.lower() in YAML_SUFFIXES or "\ncompute_environment:" in f"\n{text}"


def read_text(path: Path) -> str:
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


def parse_json(path: Path, text: str) -> Mapping[str, Any]:
    """Uses hjson, as DeepSpeed does, so that the same files are accepted."""
    import hjson

    try:
        config = hjson.loads(text, object_pairs_hook=_without_repeats)
    except hjson.HjsonDecodeError as error:
        raise SettingsError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise SettingsError(f"{path}: nested too deeply") from None
    except IndexError:  # hjson runs off the end of some files
        raise SettingsError(f"{path}, line {len(text.splitlines())}: the file ends too early") from None
    except (ValueError, OverflowError) as error:  # a repeated key, or a number that Python will not convert
        raise SettingsError(f"{path}: {error}") from None
    if not isinstance(config, dict):
        raise SettingsError(f"{path}, line 1: a DeepSpeed config is an object, not a {type(config).__name__}")
    return config


def parse_yaml(path: Path, text: str) -> Any:
    try:
        import yaml
    except ImportError:
        raise SettingsError(f"{path}: reading YAML needs PyYAML; or name the DeepSpeed config itself") from None
    if len(text) > MAX_YAML_BYTES:
        raise SettingsError(f"{path}: too large for a YAML config; the limit is {MAX_YAML_BYTES} bytes")
    try:
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        raise SettingsError(f"{path}, line {mark.line + 1}, column {mark.column + 1}: {error.problem}") from None
    except RecursionError:
        raise SettingsError(f"{path}: nested too deeply") from None
    except yaml.YAMLError as error:
        raise SettingsError(f"{path}: {error}") from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:  # from PyYAML's conversion of a value
        raise SettingsError(f"{path}: a date, number or tagged value is not valid: {error}") from None
