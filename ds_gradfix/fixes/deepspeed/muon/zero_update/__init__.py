"""Make Muon's update once a step, from each matrix's whole gradient, when ZeRO has unscaled and clipped that."""

from __future__ import annotations

from .....registry import Handler, NotNeeded, Patch, lazy_module
from ...engine.seams import INIT, TAKE_STEP
from ...zero.seams import FLAT_PARTITION
from .. import seams
from .._update import is_muon

_handlers = lazy_module(f"{__name__}.handlers")


def _probe() -> None:
    if "use_muon" not in FLAT_PARTITION.words():
        raise NotNeeded("ZeRO makes no Muon update before it clips")
    FLAT_PARTITION.expect(starts_with=["self", "tensor_list"], takes=["param_group_idx"], uses=["muon_update"])


def _refuses_offload() -> bool:
    return any("Muon with reduce scatter" in word for word in seams.ZERO_INIT.words())


PATCH = Patch(
    id="zero-muon-update",
    fault="under ZeRO, Muon's update is clipped, misscaled, made from part of a gradient, or not made at all",
    affected=">=0.17.6",
    silent=True,
    changes_numbers="Muon now orthogonalises each whole, clipped gradient once a step; its updates may be far larger",
    configs=(
        {"optimizer": ("muon",), "zero_stage": (1, 2, 3)},
        {"optimizer": ("muon",), "precision": ("bf16",), "fp32_sums": (True,)},
    ),
    only_if="the job clips or has a dynamic loss scale; before 0.19.8, in most other jobs too",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(INIT, _handlers.take_over),
        Handler(TAKE_STEP, _handlers.step, concerns=lambda engine: is_muon(engine.basic_optimizer)),
        Handler(FLAT_PARTITION, _handlers.keep_gradients, concerns=lambda zero: is_muon(zero.optimizer)),
        Handler(seams.UPDATE_ON_HOST, _handlers.wait_for_step),
        Handler(seams.STAGE3_UPDATE_BUCKET, _handlers.wait_for_step),
        Handler(seams.STAGE3_UPDATE_SUMS, _handlers.wait_for_step),
        Handler(seams.ZERO_INIT, _handlers.allow_offload, needed=_refuses_offload),
    ),
)
