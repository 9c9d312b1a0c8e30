"""What a DeepSpeed config says about the settings that faults depend on."""

from __future__ import annotations

import contextlib
from typing import AbstractSet, Any, Callable, Dict, Mapping, Protocol, Sequence

from ..errors import SettingsError
from ..registry.releases import may_hold, release_of

# The values that each fact may have: several where the config says "auto". A fact that is missing may have any.
Facts = Dict[str, AbstractSet[object]]
# Alternatives. Each names facts, with the values that expose a fault.
Configs = Sequence[Mapping[str, Sequence[object]]]
EITHER = frozenset({True, False})
_AUTO: Any = object()
_WORDS = {"true": True, "false": False}
_DTYPES = {**dict.fromkeys(("fp16", "float16", "half"), "fp16"), **dict.fromkeys(("bf16", "bfloat16"), "bf16")}
_Reader = Callable[[Mapping[str, Any]], AbstractSet[object]]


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


def _flag(config: Mapping[str, Any], path: str, default: bool = False) -> AbstractSet[object]:
    def read(value: Any) -> bool:
        return _WORDS[value.lower()] if isinstance(value, str) else bool(value)

    return _test(_setting(config, path, default, read, "true, false"), bool)


def _test(value: Any, test: Callable[[Any], bool]) -> AbstractSet[object]:
    return EITHER if value is _AUTO else {test(value)}


def _zero(config: Mapping[str, Any]) -> Facts:
    if isinstance(config.get("zero_optimization"), bool):  # the oldest form
        return {"zero_stage": {int(config["zero_optimization"])}, "offload": {False}}
    stage = _setting(config, "zero_optimization.stage", 0, lambda v: range(4).index(int(v)), "0, 1, 2, 3")
    new_form = _offloaded_to("zero_optimization.offload_optimizer.device")(config)
    old_form = _flag(config, "zero_optimization.cpu_offload")
    offload = new_form if old_form == {False} else old_form
    return {"zero_stage": {0, 1, 2, 3} if stage is _AUTO else {stage}, "offload": offload}


def _precision(config: Mapping[str, Any]) -> AbstractSet[object]:
    bf16 = "bfloat16" if "bfloat16" in config else "bf16"
    flags = {"fp16": _flag(config, "fp16.enabled"), "bf16": _flag(config, f"{bf16}.enabled")}
    certain: set[object] = {name for name, flag in flags.items() if flag == {True}}
    if len(certain) > 1:
        raise SettingsError("fp16.enabled and bf16.enabled are both true")
    return certain or {"fp32", *(name for name, flag in flags.items() if True in flag)}


def _accumulates(config: Mapping[str, Any], more_than: int) -> AbstractSet[object]:
    steps = _number(config, "gradient_accumulation_steps", None)
    if steps is not None:
        return _test(steps, lambda count: count > more_than)
    # DeepSpeed then derives it from the two batch sizes and the number of ranks, which no config holds.
    total, micro = _number(config, "train_batch_size", None), _number(config, "train_micro_batch_size_per_gpu", None)
    if total is None or micro is None:
        return {False}
    return EITHER if _AUTO in (total, micro) or total > more_than * micro else {False}


def _dtype(name: str) -> str:
    return _DTYPES[str(name).lower().replace("torch.", "")]


def _autocast(config: Mapping[str, Any]) -> AbstractSet[object]:
    dtype = _setting(config, "torch_autocast.dtype", "fp16", _dtype, "a dtype")  # torch's default on a GPU
    dtypes = {"fp16", "bf16"} if dtype is _AUTO else {dtype}
    return {kind for enabled in _flag(config, "torch_autocast.enabled") for kind in (dtypes if enabled else {"off"})}


def _optimizer(config: Mapping[str, Any]) -> AbstractSet[object]:
    return {_setting(config, "optimizer.type", "script", lambda name: str(name).lower(), "a name")}


def _overlap_comm(config: Mapping[str, Any]) -> AbstractSet[object]:
    by_stage = (_flag(config, "zero_optimization.overlap_comm", stage == 3) for stage in _zero(config)["zero_stage"])
    return {value for values in by_stage for value in values}


def _switch(*paths: str, default: bool = False) -> _Reader:
    """Several paths are spellings of one setting."""
    return lambda config: max((_flag(config, path, default) for path in paths), key=lambda values: True in values)


def _above_one(path: str) -> _Reader:
    return lambda config: _test(_number(config, path, 1), lambda size: size > 1)


def _offloaded_to(path: str) -> _Reader:
    return lambda config: _test(_setting(config, path, "none", str, "a device"), lambda name: name != "none")


# Settings that few configs have. DeepSpeed reads them in many ways, so a value that we cannot read is no error here.
_RARE: dict[str, _Reader] = {
    "autocast": _autocast,  # "off", "fp16" or "bf16"
    "optimizer": _optimizer,  # its type in lower case, or "script" if the config has none; the rest are True or False
    "autotp": _above_one("tensor_parallel.autotp_size"),
    "sequence_parallel": _above_one("sequence_parallel_size"),
    "hpz": _above_one("zero_optimization.zero_hpz_partition_size"),
    "mics": lambda config: _test(_number(config, "zero_optimization.mics_shard_size", -1), lambda size: size > 0),
    "overlap_comm": _overlap_comm,
    "contiguous_gradients": _switch("zero_optimization.contiguous_gradients", default=True),
    "reduce_scatter": _switch("zero_optimization.reduce_scatter", default=True),
    "round_robin_gradients": _switch("zero_optimization.round_robin_gradients"),
    "quantized_gradients": _switch("zero_optimization.zero_quantized_gradients"),
    "elastic_checkpoint": _switch("zero_optimization.elastic_checkpoint"),
    "offload_param": _offloaded_to("zero_optimization.offload_param.device"),
    "fetch_by_all_reduce": _switch(
        "zero_optimization.stage3_use_all_reduce_for_fetch_params", "zero_optimization.use_all_reduce_for_fetch_params"
    ),
    "predivide": lambda config: _test(_number(config, "gradient_predivide_factor", 1), lambda factor: factor != 1),
    "prescale": _switch("prescale_gradients"),
    "sparse_gradients": _switch("sparse_gradients"),
    "universal_checkpoint": _switch("checkpoint.load_universal"),
    "wall_clock_breakdown": _switch("wall_clock_breakdown"),
}


def _rare(config: Mapping[str, Any]) -> Facts:
    facts: Facts = {}
    for name, read in _RARE.items():
        with contextlib.suppress(SettingsError):
            facts[name] = read(config)
    return {name: values for name, values in facts.items() if _AUTO not in values}


def facts_of(config: Mapping[str, Any], deepspeed_version: str | None) -> Facts:
    """Raises `SettingsError` for a value of the wrong type."""
    default_clipping = 1.0 if may_hold(">=0.19.3", deepspeed_version) else 0.0
    sums = _setting(config, "data_types.grad_accum_dtype", "", str, "a dtype")
    return {
        **_zero(config),
        "precision": _precision(config),
        "accumulation": _accumulates(config, more_than=1),
        "middle_micro_batches": _accumulates(config, more_than=2),
        "fp32_sums": _test(sums, lambda name: name.lower() in ("fp32", "float32", "float", "torch.float32")),
        "clipping": _test(_number(config, "gradient_clipping", default_clipping), lambda norm: norm > 0),
        "dynamic_loss_scale": _test(_number(config, "fp16.loss_scale", 0), lambda scale: scale == 0),
        **_rare(config),
    }


def may_expose(facts: Facts, configs: Configs) -> bool:
    return any(
        all(name not in facts or not facts[name].isdisjoint(values) for name, values in needs.items())
        for needs in configs
    )


class _Known(Protocol):
    @property
    def affected(self) -> str: ...
    @property
    def configs(self) -> Configs: ...
    @property
    def only_if(self) -> str: ...


def certainly_applies(fault: _Known, version: str | None, facts: Facts) -> bool:
    """Whether the release and the settings are enough, whatever the model and the script."""
    if fault.only_if or release_of(version) is None or not may_hold(fault.affected, version):
        return False
    return any(
        all(name in facts and facts[name] <= set(values) for name, values in needs.items()) for needs in fault.configs
    )
