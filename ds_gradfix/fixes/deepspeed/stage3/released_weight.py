"""Name the cause when backward meets the empty tensor that ZeRO-3 leaves in a released parameter."""

from __future__ import annotations

import re

from ....errors import GradfixError
from ....registry import Patch, Target
from ....views.engine import Engine
from ....views.wrappers import has_stage3
from ..passes import events

_MEETS_EMPTY_TENSOR = re.compile(r"got \[0\] but expected|(tensor [ab]|vec) \(0\)")


def _probe() -> None:
    Target("deepspeed.runtime.zero.partition_parameters:free_param").expect(uses=["empty", "NOT_AVAILABLE"])


def _explain(engine: Engine, error: Exception) -> None:
    message = str(error).partition("\n")[0]
    if type(error) is RuntimeError and _MEETS_EMPTY_TENSOR.search(message):
        PATCH.acted()
        raise GradfixError(
            f"backward has met a parameter that ZeRO-3 had released and emptied ({message}). ZeRO-3 gathers a "
            "parameter only while its module runs, and for that module's backward. So it is empty in a sum over "
            "parameters(), and after a GatheredParameters block has ended. Compute that term in the forward of a "
            "module that reads the parameter as an attribute, and return it in a tuple or dict; or use ZeRO stage 2."
        ) from error


PATCH = Patch(
    id="zero-stage3-released-weight",
    fault="a loss that uses a ZeRO-3 parameter outside its module crashes in backward, with an error about shapes",
    configs=({"zero_stage": (3,)},),
    only_if="the loss reads parameters(), or a gathered weight; the patch then names the cause",
    probe=_probe,
    listeners=(events.pass_raised.calls(_explain, concerns=has_stage3),),
)
