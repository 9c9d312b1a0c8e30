"""Keep weight decay from the frozen parameters that the half-precision wrappers hold.

They stay in the wrappers' groups, since checkpoints have an entry for each.
"""

from __future__ import annotations

from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch, Target
from ....views.optimizers import Fp16Optimizer, FusedOptimizer, UnfusedOptimizer
from . import seams


def _probe() -> None:
    constructor = Target(f"{seams.FUSED}.__init__")
    if "trainable" in constructor.words():
        raise NotNeeded("the wrappers hold only trainable parameters")
    constructor.expect(uses=["fp16_groups", "fp32_groups_flat"])
    seams.UNFUSED_STEP.expect(uses=["fp32_groups", seams.UNFUSED_UNSCALE.name])


def _decayed_and_frozen(wrapper: Fp16Optimizer) -> list[tuple[int, int]]:
    """The group and place of each frozen weight. One with a gradient from before the freeze steps, as in PyTorch."""
    found = [
        (number, place)
        for number, (settings, group) in enumerate(zip(wrapper.optimizer.param_groups, wrapper.fp16_groups))
        if settings.get("weight_decay")
        for place, parameter in enumerate(group)
        if not parameter.requires_grad and parameter.grad is None
    ]
    if found:
        PATCH.changed_results(on_every_rank=False)
    return found


def _withhold_zeros(original: Original, wrapper: UnfusedOptimizer, *args: Any, **kwargs: Any) -> Any:
    for number, place in _decayed_and_frozen(wrapper):
        wrapper.fp32_groups[number][place].grad = None
    return original(wrapper, *args, **kwargs)


def _restore_masters(original: Original, wrapper: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
    """A group is one flat tensor, so undo the decay from the model, which still has the old values after the step."""
    frozen = _decayed_and_frozen(wrapper)
    if not frozen:
        return original(wrapper, *args, **kwargs)

    def restore(*_: Any) -> None:
        masters: list[Any] = [
            flat.detach().split([parameter.numel() for parameter in group])
            for flat, group in zip(wrapper.fp32_groups_flat, wrapper.fp16_groups)
        ]
        for number, place in frozen:
            masters[number][place].copy_(wrapper.fp16_groups[number][place].flatten())

    with wrapper.optimizer.register_step_post_hook(restore):
        return original(wrapper, *args, **kwargs)


def _steps_on_masters(wrapper: Any) -> bool:
    """The legacy kernels write the model's weights themselves."""
    return not (getattr(wrapper, "fused_adam_legacy", False) or getattr(wrapper, "fused_lamb_legacy", False))


PATCH = Patch(
    id="engine-frozen-decay",
    fault="half precision without ZeRO applies weight decay to the frozen parameters that the optimizer was given",
    affected="<0.19.1",
    silent=True,
    changes_numbers="with half precision and no ZeRO, weight decay leaves frozen parameters alone",
    configs=({"precision": ("fp16", "bf16"), "zero_stage": (0,)},),
    only_if="the optimizer has weight decay and was given frozen parameters; with bf16, from 0.17.6",
    probe=_probe,
    handlers=(
        Handler(seams.UNFUSED_UNSCALE, _withhold_zeros, concerns=_steps_on_masters),
        Handler(seams.FUSED_STEP, _restore_masters, concerns=_steps_on_masters),
    ),
)
