"""Say when the Trainer drops the optimizer that it was given.

That happens before DeepSpeed reads its config, and so before the flag turns us on. But the callbacks keep the script's
optimizer until the engine has been built, and are then handed the new one.
"""

from __future__ import annotations

from typing import Any

from .... import log
from ....registry import Edits, Patch, Target

_NEW_CALLBACKS = Target("transformers.trainer_callback:CallbackHandler.__init__")


def _probe() -> None:
    _NEW_CALLBACKS.expect(takes=["optimizer"])


def _layers(optimizer: Any) -> list[Any]:
    """accelerate's wrapper, DeepSpeed's, and the optimizer itself."""
    layers = [optimizer]
    while (inner := getattr(layers[-1], "__dict__", {}).get("optimizer")) is not None and inner not in layers:
        layers.append(inner)
    return layers


def _is_for_deepspeed(optimizer: Any) -> bool:
    return type(optimizer).__name__ == "DeepSpeedOptimizerWrapper"


class _WatchedOptimizer:
    """A descriptor for the callbacks' `optimizer`. It has no `__get__`, so reading the attribute stays as it is."""

    def __set__(self, callbacks: Any, new: Any) -> None:
        given, vars(callbacks)["optimizer"] = vars(callbacks).get("optimizer"), new
        if given is None or _is_for_deepspeed(given) or not _is_for_deepspeed(new) or given in _layers(new):
            return
        PATCH.acted()
        if log.rank() == 0:
            log.say(
                f"Under DeepSpeed the Trainer drops the {type(given).__name__} that it got as `optimizers`, and trains "
                f"with a new {type(_layers(new)[-1]).__name__}. Pass `optimizer_cls_and_kwargs`, or override "
                "`create_optimizer`."
            )


def _install(edits: Edits) -> None:
    edits.set(_NEW_CALLBACKS.owner(), "optimizer", _WatchedOptimizer())


PATCH = Patch(
    id="transformers-ignored-optimizer",
    fault="under DeepSpeed the Trainer drops the optimizer that it was given, and builds another",
    silent=True,
    mends=False,
    only_if="the script passes `optimizers` to a Trainer",
    probe=_probe,
    install=_install,
)
