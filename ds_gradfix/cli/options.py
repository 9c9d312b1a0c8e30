"""Read the options of a command whose parser we do not have."""

from __future__ import annotations

from typing import Any, Sequence


def options_in(words: Sequence[str]) -> dict[str, Any]:
    """From `--name value`, `--name=value` and `name=value`. An option without a value is True."""
    options: dict[str, Any] = {}
    for word, following in zip(words, [*words[1:], "-"]):
        name, equals, value = word.lstrip("-").partition("=")
        if equals:
            options[name] = value
        elif word.startswith("--"):
            options[name] = True if following.startswith("-") else following
    return options
