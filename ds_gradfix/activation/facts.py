"""What a DeepSpeed config says about the settings that faults depend on."""

from __future__ import annotations

from typing import AbstractSet, Any, Callable, Dict, Mapping

from ..errors import SettingsError
from ..registry import Patch
from ..registry.releases import may_hold

# The values that each fact may have: several where the config says "auto". A fact that is missing may have any.
Facts = Dict[str, AbstractSet[object]]
EITHER = frozenset({True, False})
_AUTO: Any = object()
_WORDS = {"true": True, "false": False}


def _section(config: Mapping[str, Any], *path: str) -> Mapping[str, Any]:
    for depth, key in enumerate(path, 1):
        found = config.get(key)
        config = {} if found is None else found
        if not isinstance(config, Mapping):
            raise SettingsError(f"{'.'.join(path[:depth])} must be an object, not {found!r:.60}")
    return config


def _setting(config: Mapping[str, Any], path: str, default: Any, read: Callable[[Any], Any], wanted: str) -> Any:
    *sections, key = path.split(".")
    value = _section(config, *sections).get(key)
    if value is None or value == "auto":
        return default if value is None else _AUTO
    try:
        if not isinstance(value, (str, int, float)):
            raise TypeError
        return read(value)
    except (TypeError, ValueError, KeyError, OverflowError):
        shown = f"{value!r:.60}" if isinstance(value, (str, int, float)) else f"a {type(value).__name__}"
        raise SettingsError(f'{path} must be {wanted} or "auto", not {shown}') from None


def _number(config: Mapping[str, Any], path: str, default: float | None) -> Any:
    return _setting(config, path, default, float, "a number")


def _flag(config: Mapping[str, Any], path: str) -> AbstractSet[object]:
    value = _setting(config, path, False, lambda v: _WORDS[v.lower()] if isinstance(v, str) else bool(v), "true, false")
    return _test(value, bool)


def _test(value: Any, test: Callable[[Any], bool]) -> AbstractSet[object]:
    return EITHER if value is _AUTO else {test(value)}


def _zero(config: Mapping[str, Any]) -> Facts:
    if isinstance(config.get("zero_optimization"), bool):  # the oldest form
        return {"zero_stage": {int(config["zero_optimization"])}, "offload": {False}}
    stage = _setting(config, "zero_optimization.stage", 0, lambda v: range(4).index(int(v)), "0, 1, 2, 3")
    device = _setting(config, "zero_optimization.offload_optimizer.device", "none", str, "a device")
    old_form = _flag(config, "zero_optimization.cpu_offload")
    offload = _test(device, lambda name: name != "none") if old_form == {False} else old_form
    return {"zero_stage": {0, 1, 2, 3} if stage is _AUTO else {stage}, "offload": offload}


def _precision(config: Mapping[str, Any]) -> AbstractSet[object]:
    bf16 = "bfloat16" if "bfloat16" in config else "bf16"
    flags = {"fp16": _flag(config, "fp16.enabled"), "bf16": _flag(config, f"{bf16}.enabled")}
    certain: set[object] = {name for name, flag in flags.items() if flag == {True}}
    if len(certain) > 1:
        raise SettingsError("fp16.enabled and bf16.enabled are both true")
    return certain or {"fp32", *(name for name, flag in flags.items() if True in flag)}


def _accumulation(config: Mapping[str, Any]) -> AbstractSet[object]:
    steps = _number(config, "gradient_accumulation_steps", None)
    if steps is not None:
        return _test(steps, lambda count: count > 1)
    # DeepSpeed then derives it from the two batch sizes and the number of ranks, which no config holds.
    total, micro = _number(config, "train_batch_size", None), _number(config, "train_micro_batch_size_per_gpu", None)
    return {False} if total is None or micro is None or (total == micro and total is not _AUTO) else EITHER


def facts_of(config: Mapping[str, Any], deepspeed_version: str | None) -> Facts:
    """Raises `SettingsError` for a value of the wrong type."""
    default_clipping = 1.0 if may_hold(">=0.19.3", deepspeed_version) else 0.0
    sums = _setting(config, "data_types.grad_accum_dtype", "", str, "a dtype")
    return {
        **_zero(config),
        "precision": _precision(config),
        "accumulation": _accumulation(config),
        "fp32_sums": _test(sums, lambda name: name.lower() in ("fp32", "float32", "float", "torch.float32")),
        "clipping": _test(_number(config, "gradient_clipping", default_clipping), lambda norm: norm > 0),
        "dynamic_loss_scale": _test(_number(config, "fp16.loss_scale", 0), lambda scale: scale == 0),
    }


def may_expose(facts: Facts, patch: Patch) -> bool:
    return any(
        all(name not in facts or not facts[name].isdisjoint(values) for name, values in needs.items())
        for needs in patch.configs
    )


def must_expose(facts: Facts, patch: Patch) -> bool:
    return not patch.only_if and any(
        all(name in facts and facts[name] <= set(values) for name, values in needs.items()) for needs in patch.configs
    )
