"""Hand the flag of each DeepSpeed config to ds_gradfix. If there is none, tell the plugin only if it is loaded."""

from __future__ import annotations

import difflib
import functools
import json
import os
import sys
from typing import Any, Callable, Iterable, Mapping

from . import CONFIG_KEY, load, variable

CARRIER = "DS_GRADFIX_FROM_ACCELERATE"  # holds the flag of an accelerate YAML file: see accelerate_flag.py


def keys_meant_for_us(config: Iterable[Any]) -> list[str]:
    """The key and its misspellings, which DeepSpeed would ignore without a word."""
    return [
        key
        for key in config
        if isinstance(key, str) and difflib.get_close_matches(key.lower(), [CONFIG_KEY, f"ds_{CONFIG_KEY}"], cutoff=0.8)
    ]


def flag_in(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in keys_meant_for_us(config)}


def _flag_from_accelerate(is_loaded: bool) -> dict[str, Any]:
    if CARRIER in os.environ:
        return dict(json.loads(bytes.fromhex(os.environ[CARRIER])))
    # accelerate passes on the names of its file's settings, though not their values.
    is_dropped = CONFIG_KEY in os.environ.get("ACCELERATE_CONFIG_DS_FIELDS", "").split(",")
    if is_dropped and not is_loaded and not variable("DS_GRADFIX"):
        raise load("ds_gradfix").SettingsError(
            f"the accelerate config sets {CONFIG_KEY}, but `accelerate launch` ran without ds_gradfix and dropped it. "
            "Install ds_gradfix where accelerate is installed, or set DS_GRADFIX=1"
        )
    return {}


def _after_parsing(module: str, class_name: str, watch: Callable[[Any], None]) -> None:
    config_class: Any = getattr(sys.modules.get(module), class_name, None)
    if config_class is None or getattr(config_class.__init__, "_watches_for_gradfix", False):
        return
    parse = config_class.__init__

    @functools.wraps(parse)
    def parse_and_watch(self: Any, *args: Any, **kwargs: Any) -> None:
        parse(self, *args, **kwargs)
        watch(self)

    parse_and_watch._watches_for_gradfix = True  # type: ignore[attr-defined]
    config_class.__init__ = parse_and_watch


def _follow_engines_config(parsed: Any) -> None:
    config, is_loaded = getattr(parsed, "_param_dict", {}), "ds_gradfix" in sys.modules
    flag = flag_in(config)
    if not flag and (flag := _flag_from_accelerate(is_loaded)):
        parsed._param_dict = {**config, **flag}
    if is_loaded or flag:
        steps = getattr(parsed, "gradient_accumulation_steps", "auto")  # which may come from the batch sizes
        load("ds_gradfix.activation").follow_flag(flag, {**config, "gradient_accumulation_steps": steps})


def _follow_trainers_config(parsed: Any) -> None:
    if flag := flag_in(parsed.config) or _flag_from_accelerate("ds_gradfix" in sys.modules):
        load("ds_gradfix.activation").select_by_flag(flag)


def install() -> None:
    """Every form of config (dict, path, base64, command line) is parsed by this class before an engine is built."""
    _after_parsing("deepspeed.runtime.config", "DeepSpeedConfig", _follow_engines_config)


def install_in_accelerate() -> None:
    """Trainers read the config long before DeepSpeed does, and have chosen their optimizer by then."""
    _after_parsing("accelerate.utils.deepspeed", "HfDeepSpeedConfig", _follow_trainers_config)
