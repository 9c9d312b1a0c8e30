"""Give Muon the matrices of a model that was built under `zero.Init`, whose parameters look one-dimensional."""

from __future__ import annotations

from typing import Any

from ....errors import GradfixError
from ....registry import Handler, NotNeeded, Original, Patch, Target
from ..stage3.seams import OPTIMIZER
from . import seams
from ._update import is_muon

_LEFT_TO_ADAM = ("embed", "lm_head")  # DeepSpeed's rule for whole weights


def _probe() -> None:
    if not Target(f"{OPTIMIZER}._create_momentum_buffer").exists():
        raise NotNeeded("ZeRO-3 has no Muon")
    if seams.CHOOSE_MATRICES.words() & {"_layer_shape", "ds_shape"}:
        raise NotNeeded("it goes by the shape of the whole parameter")
    seams.CHOOSE_MATRICES.expect(starts_with=["config_class", "model"], uses=["ndim", "use_muon", *_LEFT_TO_ADAM])


def _by_whole_shape(original: Original, config: Any, model: Any) -> None:
    original(config, model)
    for name, param in model.named_parameters() if config.optimizer_name == "muon" else ():
        is_matrix = len(getattr(param, "ds_shape", ())) > 1 and not any(word in name.lower() for word in _LEFT_TO_ADAM)
        if is_matrix and not param.use_muon:
            param.use_muon = True
            if param.requires_grad:
                PATCH.changed_results()


def _refuse_adams_state(original: Original, optimizer: Any, state: Any, load_optimizer_states: bool = True) -> Any:
    """The flat fp32 weights are saved by group too, so nothing in a state with other groups can be loaded."""
    if is_muon(optimizer.optimizer):
        groups = (optimizer.optimizer.param_groups, state["optimizer_state_dict"]["param_groups"])
        now, saved = (any(group.get("use_muon") for group in each) for each in groups)
        if now and not saved:
            raise GradfixError(
                "this checkpoint was trained by Adam alone, because DeepSpeed turns Muon off under zero.Init. Load it "
                f"with load_optimizer_states=False to go on with Muon, or disable {PATCH.id} to go on with Adam."
            )
    return original(optimizer, state, load_optimizer_states=load_optimizer_states)


PATCH = Patch(
    id="zero-stage3-muon-matrices",
    fault="a model built under zero.Init is trained by Adam alone, though the config asks for Muon",
    affected=">=0.18.9,<0.19.7",
    silent=True,
    changes_numbers="the matrices of a model built under zero.Init are now trained by Muon, and not by Adam",
    configs=({"optimizer": ("muon",), "zero_stage": (3,)},),
    only_if="the model is built under zero.Init, as Hugging Face's from_pretrained does",
    probe=_probe,
    handlers=(Handler(seams.CHOOSE_MATRICES, _by_whole_shape), Handler(seams.STAGE3_LOAD, _refuse_adams_state)),
)
