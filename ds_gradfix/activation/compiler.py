"""Keep `torch.compile` out of the code that follows a job's passes and steps.

That code holds state which the compiler cannot trace. Skipped, it runs as plain Python, and what it calls is compiled
as it would be without the plugin. Handlers of a model's forward pass stay traceable, or they would break its graph.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

DYNAMO = "torch._dynamo"
_PACKAGE = Path(__file__).parents[1]
_AREAS = (
    "_overrides autocast checkpoint engine masters muon norms passes precision schedulers speed stage3 streams zero"
)
_ELSEWHERE = "boundary checking peers registry/events views/clear_watch views/graph views/layout views/wrappers"
_SKIPPED = (*_ELSEWHERE.split(), *(f"fixes/deepspeed/{area}" for area in _AREAS.split()))


def keep_compiler_out() -> None:
    rules: Any = sys.modules.get(f"{DYNAMO}.trace_rules")
    if hasattr(rules, "SKIP_DIRS"):  # from torch 2.3
        rules.SKIP_DIRS.extend((_PACKAGE / place).as_posix() for place in _SKIPPED)
        rules._recompile_re()
