"""With a per-token loss, weigh the routers' losses by all tokens of a micro-batch, and not by one rank's share."""

from __future__ import annotations

from ....errors import GradfixError
from ....registry import NotNeeded, Patch
from ....views.megatron import ModelConfig
from .forward import loss_step
from .router_losses import ATTACH_Z_LOSS, expect_router, multiplying_the_scale

_SIZES = ("size", "get_tensor_and_context_parallel_world_size")


def _probe() -> None:
    expect_router()
    if "calculate_per_token_loss" not in ATTACH_Z_LOSS.words():
        raise NotNeeded("the routers do not count tokens, which megatron-router-token-count mends")
    # Faulty code reads the size of the group once, to divide by it.
    if sum(name in _SIZES for name in ATTACH_Z_LOSS.operands()) > 1:
        raise NotNeeded("the routers count the tokens of all tensor- and context-parallel ranks")
    ATTACH_Z_LOSS.expect(uses=["shape"], lacks=["all_reduce", "tensor_model_parallel_size"])
    loss_step().expect(lacks=["tensor_model_parallel_size", "get_tensor_model_parallel_world_size"])


def _factor(config: ModelConfig) -> int:
    if not config.calculate_per_token_loss:
        return 1
    shards, parts = config.tensor_model_parallel_size, config.context_parallel_size
    if config.moe_token_dispatcher_type != "alltoall_seq" or shards == 1:
        return shards * parts
    # That dispatcher gathers the tensor-parallel ranks' tokens after the z-loss, and before the balancing loss.
    if config.moe_z_loss_coeff and config.moe_aux_loss_coeff:
        raise GradfixError(
            f"with a per-token loss and the alltoall_seq dispatcher, the z-loss is {shards} times too small beside the "
            "balancing loss, and one scale serves both. Use the alltoall dispatcher."
        )
    return shards * parts if config.moe_z_loss_coeff else parts


_LOSS = {"per_token_loss": (True,), "router_loss": (True,)}
PATCH: Patch = Patch(
    id="megatron-router-per-token",
    fault="with a per-token loss, the routers' losses are too small by the tensor- times the context-parallel size",
    affected=">=0.12,<0.19.0",
    silent=True,
    changes_numbers="with a per-token loss, the routers' losses grow by the tensor- times the context-parallel size",
    configs=({**_LOSS, "tensor_parallel": (True,)}, {**_LOSS, "context_parallel": (True,)}),
    probe=_probe,
    handlers=multiplying_the_scale(_factor, lambda: PATCH),
)
