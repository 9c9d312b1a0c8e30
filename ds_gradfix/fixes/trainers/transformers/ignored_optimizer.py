"""Train with the optimizer and the scheduler that the Trainer was given, as it does without DeepSpeed."""

from __future__ import annotations

from typing import Any

from ....errors import GradfixError
from ....registry import Edits, Field, Handler, Original, Patch
from . import seams


def _probe() -> None:
    seams.START_DEEPSPEED.expect(
        starts_with=["trainer", "num_training_steps"], uses=["optimizer", "deepspeed_optim_sched"]
    )


def _is_from_an_earlier_run(optimizer: Any) -> bool:
    return type(optimizer).__module__.partition(".")[0] == "accelerate"


def _refuse_unless_usable(trainer: Any, given: Any) -> None:
    own = set(map(id, trainer.model.parameters()))
    if not all(id(param) in own for group in given.param_groups for param in group["params"]):
        raise GradfixError(
            f"the {type(given).__name__} that the Trainer got as `optimizers` holds tensors that are not the model's "
            "parameters, as after tensor parallelism or an earlier train() under DeepSpeed. Pass "
            "`optimizer_cls_and_kwargs`, or override `create_optimizer`."
        )


def _make_way_for(given: Any, scheduler: Any, config: dict[str, Any]) -> None:
    """What a script passes in wins over the config, as in `deepspeed.initialize`."""
    import torch

    config.pop("optimizer", None)
    if scheduler is not None:
        config.pop("scheduler", None)
    if not isinstance(given, (torch.optim.Adam, torch.optim.AdamW)):  # with offload, accelerate would make it an Adam
        config.setdefault("zero_force_ds_cpu_optimizer", False)


def _keep_given(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    given, scheduler = trainer.optimizer, trainer.lr_scheduler
    if given is not None and _is_from_an_earlier_run(given):
        given, scheduler = _GIVEN.get(trainer) or (None, None)
    if given is None or seams.START_DEEPSPEED.by_name(args, kwargs, after=1).get("inference"):
        return original(trainer, *args, **kwargs)
    _GIVEN.set(trainer, (given, scheduler))
    _make_way_for(given, scheduler, trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config)
    edits = Edits()
    edits.set(trainer, "create_optimizer", lambda *_: given)
    try:
        optimizer, configured = original(trainer, *args, **kwargs)
    finally:
        edits.undo()
    _refuse_unless_usable(trainer, given)
    PATCH.changed_results(f"the Trainer keeps the {type(given).__name__} that it was given, and builds no other")
    return optimizer, scheduler or configured


PATCH = Patch(
    id="transformers-ignored-optimizer",
    fault="under DeepSpeed the Trainer drops the optimizer that it was given, and builds another",
    silent=True,
    only_if="the script passes `optimizers` to a Trainer",
    probe=_probe,
    handlers=(Handler(seams.START_DEEPSPEED, _keep_given),),
)
_GIVEN: Field[Any] = Field(PATCH.id, lambda trainer: None)
