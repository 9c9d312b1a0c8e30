"""Read a DeepSpeed config as people save it, or an accelerate YAML file that leads to one."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Any, Mapping

from ..errors import SettingsError

MAX_BYTES = 1 << 20
MAX_YAML_BYTES = 1 << 16  # PyYAML is slow
MAX_DEPTH = 64
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = r"#[^\n]*|//[^\n]*|/\*.*?(?:\*/|\Z)"
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_config(path: Path) -> Mapping[str, Any]:
    text = _read_text(path)
    if path.suffix.lower() in (".yaml", ".yml") or re.search(r"^compute_environment:", text, re.M):
        return _from_accelerate(path, text)
    return _parse_config(path, text)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SettingsError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_BYTES:
        raise SettingsError(f"{path}: too large for a config; the limit is {MAX_BYTES} bytes")
    try:
        text = data.decode(_ENCODINGS.get(data[:2], "utf-8-sig"))
    except UnicodeDecodeError:
        text = data.decode("latin-1")  # only comments and names can differ, and neither matters here
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise SettingsError(f"{_place(path, text, text.index(chr(0)))}: not a text file (it holds a zero byte)")
    if not text.strip():
        raise SettingsError(f"{path}: the file is empty")
    depth = 0
    for token in re.finditer(rf"{_STRING}|{_COMMENT}|[\[\]{{}}]", text, re.S):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MAX_DEPTH:
            raise SettingsError(f"{_place(path, text, token.start())}: nested more than {MAX_DEPTH} deep")
    return text


def _place(path: Path, text: str, offset: int) -> str:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return f"{path}, line {line}, column {column}"


def _as_strict_json(text: str) -> str:
    """Blank out comments and trailing commas, keeping every position."""
    for pattern in (_COMMENT, r",(?=\s*[\]}])"):
        text = re.sub(rf"({_STRING})|{pattern}", lambda m: m[1] or re.sub(r"[^\n]", " ", m[0]), text, flags=re.S)
    return text


def _parse_config(path: Path, text: str) -> Mapping[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise SettingsError(f"{path}: the key {key!r:.60} stands twice in one object, which DeepSpeed rejects")
            found[key] = value
        return found

    try:
        try:
            config = json.loads(_as_strict_json(text), object_pairs_hook=without_repeats)
        except json.JSONDecodeError as error:
            config = _parse_hjson(path, text, error, without_repeats)
    except RecursionError:
        raise SettingsError(f"{path}: nested too deeply") from None
    except SettingsError:
        raise
    except (ValueError, OverflowError) as error:  # a number that Python will not convert
        raise SettingsError(f"{path}: {error}") from None
    if not isinstance(config, dict):
        raise SettingsError(f"{path}, line 1: a DeepSpeed config is an object, not a {type(config).__name__}")
    return config


def _parse_hjson(path: Path, text: str, json_error: json.JSONDecodeError, pairs_hook: Any) -> Any:
    """DeepSpeed reads configs with hjson, so it is installed wherever DeepSpeed is."""
    try:
        import hjson
    except ImportError:
        place = _place(path, text, json_error.pos)
        raise SettingsError(f"{place}: {json_error.msg}. If this is hjson, install the hjson package") from None
    try:
        return hjson.loads(text, object_pairs_hook=pairs_hook)
    except hjson.HjsonDecodeError as error:
        raise SettingsError(f"{_place(path, text, min(error.pos, len(text)))}: {error.msg}") from None
    except IndexError:  # hjson runs off the end of some files
        raise SettingsError(f"{_place(path, text, len(text))}: the file ends too early") from None


def _from_accelerate(path: Path, text: str) -> Mapping[str, Any]:
    document = _parse_yaml(path, text)
    options = document.get("deepspeed_config") if isinstance(document, dict) else None
    if not isinstance(options, dict) or not options:
        raise SettingsError(f"{path}: this YAML file has no deepspeed_config section, so it does not use DeepSpeed")
    named = options.get("deepspeed_config_file")
    if named not in (None, "none"):
        if not isinstance(named, str):
            raise SettingsError(f"{path}: deepspeed_config_file must be a path, not a {type(named).__name__}")
        # accelerate looks in the folder that it is started from, which need not be this one.
        candidates = [Path(named).expanduser(), *(folder / named for folder in path.absolute().parents)]
        target = next((candidate for candidate in candidates if candidate.is_file()), None)
        if target is None:
            raise SettingsError(f"{path}: its deepspeed_config_file, {named}, does not exist")
        return _parse_config(target, _read_text(target))
    precision = document.get("mixed_precision", "auto")
    return {
        "zero_optimization": {
            "stage": options.get("zero_stage", 2),
            "offload_optimizer": {"device": options.get("offload_optimizer_device")},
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
        # Aliases of aliases can make a small file expand without bound.
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) > 16:
            raise SettingsError(f"{path}: too many aliases for an accelerate config")
        return yaml.safe_load(text)
    except RecursionError:
        raise SettingsError(f"{path}: nested too deeply") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = _place(path, text, mark.index) if mark else path
        raise SettingsError(f"{place}: {getattr(error, 'problem', None) or error}") from None
