"""Hand the DeepSpeed config to ds_gradfix if it mentions the plugin, or if the plugin is loaded."""

from __future__ import annotations

import difflib
import functools
import json
import os
import sys
from typing import Any, Iterable

from . import variable

KEY = "gradfix"
CARRIER = "DS_GRADFIX_FROM_ACCELERATE"  # holds the flag of an accelerate YAML file: see accelerate_flag.py


def keys_meant_for_us(config: Iterable[Any]) -> list[str]:
    """The key and its misspellings, which DeepSpeed would ignore without a word."""
    return [
        key
        for key in config
        if isinstance(key, str) and difflib.get_close_matches(key.lower(), [KEY, f"ds_{KEY}"], cutoff=0.8)
    ]


def _flag_from_accelerate(is_loaded: bool) -> dict[str, Any]:
    if CARRIER in os.environ:
        return dict(json.loads(bytes.fromhex(os.environ[CARRIER])))
    # accelerate passes on the names of its file's settings, though not their values.
    is_dropped = KEY in os.environ.get("ACCELERATE_CONFIG_DS_FIELDS", "").split(",")
    if is_dropped and not is_loaded and not variable("DS_GRADFIX"):
        from ds_gradfix import SettingsError

        raise SettingsError(
            f"the accelerate config sets {KEY}, but `accelerate launch` ran without ds_gradfix and dropped it. "
            "Install ds_gradfix where accelerate is installed, or set DS_GRADFIX=1"
        )
    return {}


def install() -> None:
    """Every form of config (dict, path, base64, command line) is parsed by this class before an engine is built."""
    config_class: Any = getattr(sys.modules.get("deepspeed.runtime.config"), "DeepSpeedConfig", None)
    if config_class is None or getattr(config_class.__init__, "_watches_for_gradfix", False):
        return
    parse = config_class.__init__

    @functools.wraps(parse)
    def parse_and_watch(self: Any, *args: Any, **kwargs: Any) -> None:
        parse(self, *args, **kwargs)
        config, is_loaded = getattr(self, "_param_dict", {}), "ds_gradfix" in sys.modules
        if not keys_meant_for_us(config) and (flag := _flag_from_accelerate(is_loaded)):
            config = self._param_dict = {**config, **flag}
        if is_loaded or keys_meant_for_us(config):
            from ds_gradfix.activation import follow_config

            follow_config(config)

    parse_and_watch._watches_for_gradfix = True  # type: ignore[attr-defined]
    config_class.__init__ = parse_and_watch
