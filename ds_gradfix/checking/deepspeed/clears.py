"""Which gradients a script has cleared, or would have cleared had ZeRO left them in `.grad`."""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType

from ...views.clear_watch import ClearWatch

_LOOK_AHEAD = 14  # instructions: the test for None, and the two statements that it may guard


def cleared_ids(watch: ClearWatch) -> set[int]:
    return watch.cleared | {key for key in watch.found_absent if _guards_a_clear(*watch.read_at[key])}


@functools.lru_cache(maxsize=64)
def _guards_a_clear(code: CodeType, offset: int) -> bool:
    """Tells `if p.grad is not None: p.grad = None` from a loop that only logs. Both just read a None."""
    later = (each for each in dis.get_instructions(code) if each.offset > offset and each.opname != "EXTENDED_ARG")
    ahead = list(itertools.islice(later, _LOOK_AHEAD))
    for value, instruction in zip([None, None, *ahead], ahead):
        stores_none = instruction.opname == "STORE_ATTR" and value is not None and value.argrepr == "None"
        if instruction.argval == "grad" and (stores_none or instruction.opname == "DELETE_ATTR"):
            return True
    return any(instruction.argval == "zero_" for instruction in ahead)
