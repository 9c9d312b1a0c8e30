"""Sum the gradients, and do not average them in the collective, where that would divide them by the wrong number."""

from __future__ import annotations

import copy
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ....views.megatron import ModelConfig
from .. import seams
from ..distributed import expect_ddp
from ..experts import expert_shards


def _probe() -> None:
    expect_ddp()
    words = seams.BUILD_DDP.words()
    if "average_in_collective" not in words:
        raise NotNeeded("DDP does not average in the collective")
    if any(word.startswith("Cannot average in collective") for word in words):
        raise NotNeeded("DDP refuses to average a per-token loss, and scales the experts by their own group")
    seams.BUILD_DDP.expect(takes=["ddp_config"], uses=["calculate_per_token_loss", "get_data_parallel_world_size"])


def _would_average_wrongly(config: ModelConfig) -> bool:
    from megatron.core import parallel_state

    if config.calculate_per_token_loss:
        # With context parallelism, Megatron-LM's loss function has a factor that the average can cancel.
        return config.context_parallel_size == 1 and parallel_state.get_data_parallel_world_size() > 1
    return bool(config.num_moe_experts) and expert_shards(config) != config.tensor_model_parallel_size


def _sum_instead(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    arguments = seams.BUILD_DDP.by_name((model, *args), kwargs)
    if not (arguments["ddp_config"].average_in_collective and _would_average_wrongly(arguments["config"])):
        return original(model, *args, **kwargs)
    del arguments["self"]
    arguments["ddp_config"] = copy.copy(arguments["ddp_config"])  # the script may use it for another model
    arguments["ddp_config"].average_in_collective = False
    if arguments["config"].calculate_per_token_loss:
        PATCH.changed_results()
    else:
        PATCH.acted()
    return original(model, **arguments)


PATCH = Patch(
    id="megatron-average-in-collective",
    fault="average_in_collective divides a per-token loss twice, and asserts on experts that are split unlike the rest",
    affected="<0.12.0",
    silent=True,
    changes_numbers="a per-token loss is no longer also divided by the number of data-parallel ranks",
    protocol=1,
    configs=(
        {"average_in_collective": (True,), "per_token_loss": (True,), "context_parallel": (False,)},
        {"average_in_collective": (True,), "experts_split_otherwise": (True,)},
    ),
    only_if="there are several data-parallel ranks",
    probe=_probe,
    handlers=(Handler(seams.BUILD_DDP, _sum_instead),),
)
