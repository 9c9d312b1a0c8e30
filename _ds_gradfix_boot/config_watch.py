"""Hand the DeepSpeed config to ds_gradfix if it mentions the plugin, or if the plugin is loaded."""

from __future__ import annotations

import difflib
import functools
import sys
from typing import Any, Iterable

KEY = "gradfix"


def keys_meant_for_us(config: Iterable[Any]) -> list[str]:
    """The key and its misspellings, which DeepSpeed would ignore without a word."""
    return [
        key
        for key in config
        if isinstance(key, str) and difflib.get_close_matches(key.lower(), [KEY, f"ds_{KEY}"], cutoff=0.8)
    ]


def install() -> None:
    """Every form of config (dict, path, base64, command line) is parsed by this class before an engine is built."""
    config_class: Any = getattr(sys.modules.get("deepspeed.runtime.config"), "DeepSpeedConfig", None)
    if config_class is None or getattr(config_class.__init__, "_watches_for_gradfix", False):
        return
    parse = config_class.__init__

    @functools.wraps(parse)
    def parse_and_watch(self: Any, *args: Any, **kwargs: Any) -> None:
        parse(self, *args, **kwargs)
        config = getattr(self, "_param_dict", {})
        if "ds_gradfix" in sys.modules or keys_meant_for_us(config):
            from ds_gradfix.activation import follow_config

            follow_config(config)

    parse_and_watch._watches_for_gradfix = True  # type: ignore[attr-defined]
    config_class.__init__ = parse_and_watch
