"""Scale a summed layer's bias also when a parent module holds it under a name of its own."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from ...registry import Handler, Original, Patch
from ...views.tensor_parallel import SplitConfig, state_rule
from . import seams

if TYPE_CHECKING:
    import torch


def _probe() -> None:
    seams.DEFAULT_CONFIG.expect(starts_with=["module"], uses=["Scale"])


def _with_rules_for_aliases(original: Original, module: torch.nn.Module, *args: Any, **kwargs: Any) -> SplitConfig:
    """Sharding looks a parameter up under its first name only, and a parent's name comes before its child's."""
    from tensor_parallel.state_actions import Scale

    config: SplitConfig = original(module, *args, **kwargs)
    first_names: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        held_by_parent = first != name and name.startswith(first[: first.rfind(".") + 1])
        if held_by_parent and isinstance(rule := state_rule(config, name), Scale) and state_rule(config, first) is None:
            config.state_rules[re.compile(f"^{re.escape(first)}$")] = rule
            if rule.world_size > 1:
                PATCH.changed_results(f"{first} was added {rule.world_size} times to the output")
    return config


PATCH = Patch(
    id="tensor-parallel-tied-bias",
    fault="the output bias of a masked language model is added once for each rank, so logits and gradients are wrong",
    silent=True,
    only_if="the automatic config shards a tied output layer whose bias its parent also holds, as in BERT and RoBERTa",
    probe=_probe,
    handlers=(Handler(seams.DEFAULT_CONFIG, _with_rules_for_aliases),),
)
