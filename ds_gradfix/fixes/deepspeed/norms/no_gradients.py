"""Let `clip_grad_norm_` measure a model without gradients, as after a script has cleared a bad step."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, Original, Patch
from .._overrides import Overridden
from ..pipeline.seams import CLIP
from .stand_ins import TAKES, listed


def _clip(original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = listed(parameters)
    if parameters and all(each.grad is None for each in parameters):
        PATCH.acted()
        zero = parameters[0].new_zeros(1)
        parameters.append(Overridden(zero, grad=zero))
    return original(parameters, *args, **kwargs)


PATCH = Patch(
    id="engine-clip-no-gradients",
    fault="fp32 clipping without ZeRO crashes in a step that has no gradients",
    configs=({"zero_stage": (0,), "precision": ("fp32",), "clipping": (True,)},),
    only_if="the script clears the gradients before engine.step()",
    probe=lambda: CLIP.expect(starts_with=TAKES, uses=["filter", "device"]),
    handlers=(Handler(CLIP, _clip),),
)
