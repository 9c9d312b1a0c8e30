"""Leave a frozen norm of queries or keys out of the sum over the tensor-parallel ranks."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from .. import seams
from ..distributed import expect_distributed_package


def _probe() -> None:
    """Faulty code reads `requires_grad` too, so the fix is told by other names that only fixed releases use."""
    expect_distributed_package()
    if not seams.SUM_NORMS.exists() or not seams.SUM_NORMS.words().isdisjoint({"ddp_config", "params_sum"}):
        raise NotNeeded("the sum leaves out frozen parameters")
    seams.SUM_NORMS.expect(starts_with=["model", "config"], uses=["named_parameters", "q_layernorm"])


def _sum_what_trains(original: Original, model: list[Any], config: Any) -> Any:
    if not config.qk_layernorm or config.tensor_model_parallel_size == 1:
        return original(model, config)
    named = [pair for chunk in model for pair in chunk.named_parameters()]
    frozen = {id(weight) for _, weight in named if not (weight.requires_grad or hasattr(weight, "main_grad"))}
    if not any(id(weight) in frozen and ("q_layernorm" in name or "k_layernorm" in name) for name, weight in named):
        return original(model, config)
    PATCH.acted()
    trained = [(name, weight) for name, weight in named if id(weight) not in frozen]
    return original([SimpleNamespace(named_parameters=lambda: trained)], config)


PATCH = Patch(
    id="megatron-frozen-qk-norm",
    fault="under tensor parallelism, finalize_model_grads crashes on a frozen norm of queries or keys",
    affected="<0.12.0",
    configs=({"qk_layernorm": (True,), "tensor_parallel": (True,)},),
    only_if="those norms are frozen, as with LoRA or a frozen vision encoder",
    probe=_probe,
    handlers=(Handler(seams.SUM_NORMS, _sum_what_trains),),
)
