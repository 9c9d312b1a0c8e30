"""Read and check what the user asks for: the config flag, the arguments of `apply`, and the environment."""

from __future__ import annotations

import os
from typing import Any, Callable, Collection, Mapping, NamedTuple

from _ds_gradfix_boot import CONFIG_KEY

from ..checking import options as checking
from ..errors import SettingsError
from ..registry import Selection
from ..variables import switch

KnownIds = Callable[[], Collection[str]]  # lazy, since listing the ids loads every patch module


class Settings(NamedTuple):
    enabled: bool = True
    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    strict: bool = False
    audit: bool = False
    check: checking.CheckOptions | None = None


def unknown(kind: str, name: object, where: str, valid: Collection[str]) -> SettingsError:
    import difflib

    nearest = difflib.get_close_matches(str(name), list(valid), n=1, cutoff=0)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
    return SettingsError(f"unknown {kind} {name!r} in {where}{hint}")


def _wrong_type(where: str, wanted: str, value: object) -> SettingsError:
    return SettingsError(f"{where} must be {wanted}, not the {type(value).__name__} {value!r:.80}")


def check_ids(ids: Any, where: str, known_ids: KnownIds) -> tuple[str, ...]:
    if not isinstance(ids, (list, tuple, set, frozenset)) or not all(isinstance(name, str) for name in ids):
        raise _wrong_type(where, "a list of patch ids", ids)
    for name in ids:
        if name not in known_ids():
            raise unknown("patch id", name, where, known_ids())
    return tuple(ids)


def parse(value: Any, where: str, known_ids: KnownIds) -> Settings:
    """`value` is what stands after "gradfix" in a DeepSpeed config."""
    if isinstance(value, bool):
        return Settings(enabled=value)
    if not isinstance(value, Mapping):
        raise _wrong_type(where, "true, false or an object", value)
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if key not in Settings._fields:
            raise unknown("key", key, where, Settings._fields)
        if key in ("enable", "disable"):
            item = check_ids(item, f"{key!r} of {where}", known_ids)
        elif key == "check":
            item = checking.from_config(item, f"{key!r} of {where}")
        elif not isinstance(item, bool):
            raise _wrong_type(f"{key!r} of {where}", "true or false", item)
        fields[key] = item
    settings = Settings(**fields)
    if both := sorted(set(settings.enable) & set(settings.disable)):
        raise SettingsError(f"{both[0]!r} is under both 'enable' and 'disable' of {where}")
    return settings


def from_flag(flag: Mapping[str, Any], known_ids: KnownIds) -> Settings | None:
    """`flag` holds the entries of a DeepSpeed config that are meant for the plugin, misspelt ones too."""
    for key in flag.keys() - {CONFIG_KEY}:
        raise unknown("key", key, "the DeepSpeed config", [CONFIG_KEY])
    return from_config(flag, known_ids) if flag else None


def from_config(config: Mapping[str, Any], known_ids: KnownIds) -> Settings:
    return parse(config.get(CONFIG_KEY, True), f'"{CONFIG_KEY}" in the DeepSpeed config', known_ids)


def forced_off() -> bool:
    return switch("DS_GRADFIX") is False


def _ids_in(variable: str, known_ids: KnownIds) -> frozenset[str]:
    return frozenset(check_ids(os.environ.get(variable, "").replace(",", " ").split(), variable, known_ids))


def selection(settings: Settings, source: str, known_ids: KnownIds) -> Selection:
    """Combine the settings with the environment, which has the last word."""
    if forced_off():
        return Selection(off_because="turned off by DS_GRADFIX=0")
    on, off = _ids_in("DS_GRADFIX_ENABLE", known_ids), _ids_in("DS_GRADFIX_DISABLE", known_ids)
    if both := sorted(on & off):
        raise SettingsError(f"{both[0]!r} is in both DS_GRADFIX_ENABLE and DS_GRADFIX_DISABLE")
    off_because = "" if settings.enabled else f"turned off by {source}"
    strict = settings.strict or bool(switch("DS_GRADFIX_STRICT"))
    return Selection(off_because, on.union(settings.enable), off.union(settings.disable) - on, strict)
