"""Environment variables that are on or off."""

from __future__ import annotations

import _ds_gradfix_boot

from .errors import SettingsError

WORDS = {**dict.fromkeys(("1", "true", "yes", "on"), True), **dict.fromkeys(("0", "false", "no", "off"), False)}


def switch(variable: str) -> bool | None:
    """None if it is unset or empty."""
    value = _ds_gradfix_boot.variable(variable)
    word = value.strip().lower()
    if word and word not in WORDS:
        raise SettingsError(f"{variable} must be 1 or 0, not {value!r}")
    return WORDS.get(word)
