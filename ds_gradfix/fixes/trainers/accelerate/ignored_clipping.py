"""Say when `accelerator.clip_grad_norm_` asks for other clipping than DeepSpeed does.

It cannot be made to work: `accelerator.backward` has taken the step by the time that it is called.
"""

from __future__ import annotations

import math
from typing import Any

from .... import log
from ....registry import Field, Handler, Original, Patch
from ....views.trainers import Accelerator
from . import seams


def _probe() -> None:
    seams.CLIP.expect(uses=["DEEPSPEED"], takes=["max_norm", "norm_type"], lacks=["gradient_clipping"])


def _difference(engine: Any, max_norm: float, norm_type: float) -> str:
    limit, config = float(engine.gradient_clipping() or 0), engine._config._param_dict
    if math.isinf(max_norm):  # a way to read the norm, which Hugging Face's Trainer takes if max_grad_norm is 0
        if not limit or "gradient_clipping" in config:
            return ""
        return (
            f"DeepSpeed clips gradients at {limit:g}, its default, though the script asks for no clipping. "
            'Set "gradient_clipping" in the DeepSpeed config; 0 turns it off.'
        )
    if norm_type == 2 and math.isclose(limit, max_norm):
        return ""
    call = f"accelerator.clip_grad_norm_(max_norm={max_norm:g}{'' if norm_type == 2 else f', norm_type={norm_type:g}'})"
    outcome = f"the 2-norm is clipped at {limit:g}" if limit else "gradients are not clipped"
    return (
        f"{call} does nothing under DeepSpeed, and {outcome}. "
        f'Set "gradient_clipping": {max_norm:g} in the DeepSpeed config, or "auto" for max_grad_norm of a Trainer.'
    )


def _compare_with_config(original: Original, accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    result = original(accelerator, *args, **kwargs)
    wrapper = getattr(accelerator, "deepspeed_engine_wrapped", None)
    # Only the first call: a later `max_norm` may be a tensor on the device, which the host must not wait for.
    if wrapper is not None and not _IS_COMPARED.of(wrapper.engine):
        _IS_COMPARED.set(wrapper.engine, True)
        asked = seams.CLIP.by_name((accelerator, *args), kwargs)
        max_norm = math.inf if asked["max_norm"] is None else float(asked["max_norm"])
        if difference := _difference(wrapper.engine, max_norm, float(asked.get("norm_type", 2))):
            PATCH.acted()
            if log.rank() == 0:
                log.say(difference)
    return result


PATCH = Patch(
    id="accelerate-ignored-clipping",
    fault="accelerator.clip_grad_norm_ and max_grad_norm do nothing under DeepSpeed, which clips as its config says",
    silent=True,
    mends=False,
    only_if="the script asks accelerate for other clipping than gradient_clipping gives",
    probe=_probe,
    handlers=(Handler(seams.CLIP, _compare_with_config),),
)
_IS_COMPARED = Field(PATCH.id, lambda engine: False)
