"""Scale a summed layer's bias also when a parent module holds it under a name of its own."""

from __future__ import annotations

import importlib
import re
from typing import Any, Callable

from ...registry import Edits, Patch


def _with_rules_for_aliases(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Sharding looks a parameter up under its first name only, and a parent's name comes before its child's."""
    from tensor_parallel.state_actions import Scale

    config = original(module, *args, **kwargs)

    def rule_for(name: str) -> Any:
        return next((action for pattern, action in config.state_rules.items() if pattern.search(name)), None)

    first_names: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        held_by_parent = first != name and name.startswith(first[: first.rfind(".") + 1])
        if held_by_parent and isinstance(rule_for(name), Scale) and rule_for(first) is None:
            config.state_rules[re.compile(f"^{re.escape(first)}$")] = rule_for(name)
    return config


def install(edits: Edits) -> None:
    from ...registry.shape import expect

    autoconfig = importlib.import_module("tensor_parallel.autoconfig")
    expect(autoconfig, "get_default_config", takes=["module"], uses=["Scale"])
    edits.wrap(autoconfig, "get_default_config", _with_rules_for_aliases)


PATCH = Patch(
    id="tensor-parallel-tied-bias",
    fault="the output bias of a masked language model is added once for each rank, so logits and gradients are wrong",
    affected="",
    install=install,
    silent=True,
    changes_numbers="under the automatic config, the output bias of BERT-like models is added once, not once a rank",
    only_if="the automatic config shards a tied output layer whose bias its parent also holds, as in BERT and RoBERTa",
)
