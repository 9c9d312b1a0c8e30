"""Clip fp32 gradients by a norm that holds every rank's experts."""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from ..norms.stand_ins import TAKES, clip_alike, listed, measuring
from ..pipeline.seams import CLIP
from .norm import expert_groups, experts_among, share_of_norm


def _probe() -> None:
    if "is_moe_param" in CLIP.words():
        raise NotNeeded("clipping knows about experts")
    CLIP.expect(starts_with=TAKES, uses=["_get_data_parallel_group"])


def _clip(original: Original, parameters: Any, max_norm: float, norm_type: Any = 2, mpu: Any = None) -> Any:
    import torch.distributed as dist

    parameters = listed(parameters)
    spread = {name for name, group in expert_groups().items() if dist.get_world_size(group) > 1}
    experts = [each for each in experts_among(parameters) if each.group_name in spread] if spread else []
    if not experts:
        return original(parameters, max_norm, norm_type, mpu)
    share = share_of_norm(experts, mpu, float(norm_type))
    replaced = set(map(id, experts))
    measured = [each for each in parameters if id(each) not in replaced]
    measured.append(measuring(experts[0], share, model_parallel=True, ds_pipe_replicated=False))
    norm = original(measured, max_norm, norm_type, mpu)
    if clip_alike([each.grad for each in experts if each.grad is not None], norm, max_norm):
        PATCH.changed_results()
    return norm


PATCH = Patch(
    id="engine-expert-clip",
    fault="fp32 clipping without ZeRO averages the ranks' norms, each of which holds that rank's experts alone",
    affected="<0.20.2",
    silent=True,
    changes_numbers="fp32 clipping uses the norm of all experts, which is larger",
    configs=({"zero_stage": (0,), "precision": ("fp32",), "clipping": (True,)},),
    only_if="the model has a deepspeed.moe layer with an ep_size over 1",
    protocol=1,
    probe=_probe,
    handlers=(Handler(CLIP, _clip),),
)
