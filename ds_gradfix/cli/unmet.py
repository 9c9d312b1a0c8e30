"""Features that no test of ours has run. They have code of their own, where faults may lie that no patch knows."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ..views.engine import COMPRESSING_OPTIMIZERS
from .options import options_in

_MEGATRON_OPTIONS = {
    **dict.fromkeys(("--use-megatron-fsdp", "--use-custom-fsdp", "--use-torch-fsdp2"), "FSDP"),
    **dict.fromkeys(("--enable-cuda-graph", "--external-cuda-graph", "--cuda-graph-impl"), "CUDA graphs"),
    "--use-precision-aware-optimizer": "the precision-aware optimizer",
    "--num-distributed-optimizer-instances": "several optimizer instances",
    "--fp8-format": "fp8",
    "--fp4-format": "fp4",
}
_TURN_IT_OFF = ("none", "1")


def unmet_in_arguments(arguments: Sequence[str]) -> list[str]:
    given = (f"--{name}" for name, value in options_in(arguments).items() if value not in _TURN_IT_OFF)
    return list(dict.fromkeys(_MEGATRON_OPTIONS[option] for option in given if option in _MEGATRON_OPTIONS))


def unmet_in_config(config: Mapping[str, Any]) -> list[str]:
    zero = _at(config, "zero_optimization")
    is_used = {
        "ZenFlow": _at(zero, "zenflow") is not None,
        "Reflow": _at(zero, "reflow") is not None,
        "SuperOffload": _at(zero, "offload_optimizer", "super_offload"),
        "NVMe offload": "nvme" in (_at(zero, "offload_optimizer", "device"), _at(zero, "offload_param", "device")),
        "DeepCompile": _at(config, "compile", "deepcompile"),
        "Apex AMP": _at(config, "amp", "enabled") is True,  # the Trainer turns "auto" into false
        "a 1-bit optimizer": str(_at(config, "optimizer", "type")).lower() in map(str.lower, COMPRESSING_OPTIMIZERS),
    }
    return [feature for feature, used in is_used.items() if used]


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
