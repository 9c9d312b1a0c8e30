"""Tell `if p.grad is not None: p.grad = None` from a loop that only logs. Under ZeRO both just read a None."""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType

_LOOK_AHEAD = 30  # instructions: the test for None, and the few statements that it may guard
# A clear that depends on anything more than that test may never happen, so no other instruction may come between.
_STRAIGHT = ("LOAD_", "IS_OP", "COMPARE_OP", "TO_BOOL", "JUMP", "PRECALL", "CALL", "POP_TOP", "NOT_TAKEN", "NOP")


@functools.lru_cache(maxsize=64)
def guards_a_clear(code: CodeType, offset: int) -> bool:
    """`offset` is that of the instruction that has read `.grad`."""
    later = (each for each in dis.get_instructions(code) if each.offset > offset and each.opname != "EXTENDED_ARG")
    ahead, tests = list(itertools.islice(later, _LOOK_AHEAD)), 0
    for number, instruction in enumerate(ahead):
        if tests and _is_a_clear(instruction, [each.argrepr for each in ahead[max(0, number - 2) : number]]):
            return True
        is_test = instruction.opname.startswith("POP_JUMP")
        tests += is_test
        if tests > 1 or not (is_test or instruction.opname.startswith(_STRAIGHT)):
            break
    return False


def _is_a_clear(instruction: dis.Instruction, before: list[str]) -> bool:
    if instruction.argval == "zero_":
        return before[-1] == "grad" or before == ["grad", "data"]
    stores_none = instruction.opname == "STORE_ATTR" and before[0] == "None"
    return instruction.argval == "grad" and (stores_none or instruction.opname == "DELETE_ATTR")
