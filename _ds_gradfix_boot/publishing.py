"""The network is no part of a trial's view, so turn off what jobs commonly publish through it."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable, MutableMapping, NoReturn

from .import_hook import when_imported

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
}
# Without these, MLflow and Trackio write to local files.
_DESTINATIONS = (
    *("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"),
    *("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_DATASET_ID", "TRACKIO_BUCKET_ID", "TRACKIO_WEBHOOK_URL"),
)
# Every `push_to_hub` goes through these.
_HUB_WRITERS = ("create_repo", "create_commit", "preupload_lfs_files", "upload_folder")


def turn_off_trackers(environment: MutableMapping[str, str]) -> None:
    environment.update(_SWITCHES)
    for name in _DESTINATIONS:
        environment.pop(name, None)


def turn_off(left_out: Callable[[str], None]) -> None:
    """In this process, whose launch script may have set the variables anew. `left_out` gets the name of an upload."""
    turn_off_trackers(os.environ)
    when_imported("transformers.trainer", functools.partial(_turn_off_push_to_hub, left_out))
    when_imported("huggingface_hub.hf_api", functools.partial(_refuse_hub_writes, left_out))


def _turn_off_push_to_hub(left_out: Callable[[str], None]) -> None:
    trainer_class = sys.modules["transformers.trainer"].Trainer

    def in_place_of_init_hf_repo(trainer: Any, *_: Any, **__: Any) -> None:
        """The first thing that a Trainer does about the Hub."""
        trainer.args.push_to_hub = False
        left_out("Trainer.push_to_hub")

    trainer_class.init_hf_repo = in_place_of_init_hf_repo


def _refuse_hub_writes(left_out: Callable[[str], None]) -> None:
    """The Hub's only switch, its offline mode, stops downloads too. So uploads alone fail as they would offline."""
    module = sys.modules["huggingface_hub.hf_api"]

    def refuse(name: str, *_: Any, **__: Any) -> NoReturn:
        left_out(f"huggingface_hub.{name}")
        raise ConnectionError(f"`ds-gradfix check` refuses huggingface_hub's {name}. Check the job without its uploads")

    for name in _HUB_WRITERS:
        for owner in (module, module.HfApi):
            setattr(owner, name, functools.partial(refuse, name))
