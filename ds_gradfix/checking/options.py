"""What a check is asked to do, from a call, a config or the environment. Imports no framework."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from _ds_gradfix_boot import variable

from ..errors import SettingsError
from ..variables import WORDS, switch

VARIABLE = "DS_GRADFIX_CHECK"
# The kinds of mismatch that lie in the script or the model, and that may therefore be meant.
MEAN_OF_MEANS, LOSS_FACTOR, LOOP_COUNT, RECOMPUTATION = "mean-of-means", "loss-factor", "loop-count", "recomputation"
CUSTOM_BACKWARD, SLOPE = "custom-backward", "slope"
ACCEPTABLE = (MEAN_OF_MEANS, LOSS_FACTOR, LOOP_COUNT, RECOMPUTATION, CUSTOM_BACKWARD, SLOPE)
_KEYS = ("steps", "every", "raise", "accept", "deep")
_SWITCHES = ("raise", "deep")


class CheckOptions(NamedTuple):
    steps: int = 3
    every: int | None = None
    raises: bool | None = None  # None: only if the job is certainly wrong
    accept: tuple[str, ...] = ()
    deep: bool = False


OFF = CheckOptions(steps=0)


def from_mapping(given: Mapping[str, Any], where: str) -> CheckOptions:
    for key, value in given.items():
        if key not in _KEYS:
            raise SettingsError(f"unknown key {key!r} in {where}; the keys are {', '.join(map(repr, _KEYS))}")
        if key in _SWITCHES:
            if not isinstance(value, bool):
                raise SettingsError(f"{key!r} of {where} must be true or false, not {value!r:.80}")
        elif key == "accept":
            if not isinstance(value, (list, tuple, set, frozenset)) or any(each not in ACCEPTABLE for each in value):
                kinds = ", ".join(map(repr, ACCEPTABLE))
                raise SettingsError(f"'accept' of {where} must be a list out of {kinds}, not {value!r:.80}")
        elif (type(value) is not int or value < 1) and (key, value) != ("every", None):
            raise SettingsError(f"{key!r} of {where} must be a positive integer, not {value!r:.80}")
    accept = tuple(sorted(set(given.get("accept", ()))))
    steps = given.get("steps", CheckOptions().steps)
    return CheckOptions(steps, given.get("every"), given.get("raise"), accept, given.get("deep", False))


def from_config(value: Any, where: str) -> CheckOptions:
    """`value` is what stands after "check"."""
    if isinstance(value, bool):
        return CheckOptions() if value else OFF
    if not isinstance(value, Mapping):
        raise SettingsError(f"{where} must be true, false or an object, not the {type(value).__name__} {value!r:.80}")
    return from_mapping(value, where)


def from_environment() -> CheckOptions | None:
    """1, 0, a number of steps, or a list such as "steps=5,every=500,raise,accept=loss-factor". None if it is unset."""
    text = variable(VARIABLE).strip().lower()
    if not WORDS.get(text, bool(text)):
        return OFF if text else None
    given: dict[str, Any] = {"raise": True} if switch("DS_GRADFIX_STRICT") else {}
    for item in [] if text in WORDS else (f"steps={text}" if text.isdecimal() else text).replace(",", " ").split():
        key, has_value, value = item.partition("=")
        if key in _SWITCHES:
            given[key] = WORDS.get(value, value) if has_value else True
        elif key == "accept":
            given.setdefault(key, []).append(value)
        else:
            given[key] = int(value) if value.isdecimal() else value
    return from_mapping(given, VARIABLE)
