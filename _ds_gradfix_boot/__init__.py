"""Runs at the start of Python, so that the config flag and DS_GRADFIX work with no import in the script.

It lives outside `ds_gradfix` because importing that package turns the patches on. Every Python process of the
environment pays for it: import only what the interpreter has loaded already, and leave all work to the callbacks.

`ds_gradfix` imports this package, and not the other way round: the callbacks hand their work down through `load`.
"""

from __future__ import annotations

import os

from .import_hook import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CONFIG_KEY = "gradfix"
FRAMEWORK_MODULES = (
    "torch",
    "deepspeed",
    "megatron.core",
    "tensor_parallel",
    "neuronx_distributed",
    "lightning.pytorch",
    "pytorch_lightning",
    "accelerate",
    "transformers.trainer",
)
TRIAL_VARIABLE = "PYTHON_DS_GRADFIX_TRIAL"  # of `ds-gradfix check`; DeepSpeed passes PYTHON* on to other hosts
TRIAL_FOLDER_IN_VIEW = "/.ds_gradfix"  # exists only in that command's view of the file system
overrides: dict[str, str] = {}  # of variables, in a trial. Launchers save the environment, so they stay out of it.
started_by_pth = False  # for `ds-gradfix doctor`
loaded_to_check = False  # ds_gradfix is imported only for DS_GRADFIX_CHECK, which turns no patch on


def start_from_pth() -> None:
    global started_by_pth
    started_by_pth = True
    start()


def variable(name: str) -> str:
    return overrides.get(name) or os.environ.get(name, "")


def join_any_trial() -> None:
    if TRIAL_VARIABLE in os.environ or os.path.isdir(TRIAL_FOLDER_IN_VIEW):
        from . import trial

        trial.join()


def start() -> None:
    """Safe to call twice, which `site` does in some virtual environments."""
    join_any_trial()
    if variable("DS_GRADFIX") not in ("", "0"):
        for name in FRAMEWORK_MODULES:
            when_imported(name, _switch_on)
    when_imported("deepspeed", _watch_config)
    when_imported("accelerate.utils.deepspeed", _watch_trainers_config)
    when_imported("accelerate.utils.launch", _watch_launcher)
    if variable("DS_GRADFIX_CHECK") not in ("", "0"):
        from . import check_watch

        when_imported("deepspeed", check_watch.watch_deepspeed)
        when_imported("megatron.core.optimizer", check_watch.watch_megatron)


def load(name: str) -> Any:
    """A module of `ds_gradfix`. The first one turns the patches on."""
    import importlib

    return importlib.import_module(name)


def _switch_on() -> None:
    load("ds_gradfix")


def _watch_config() -> None:
    from . import config_watch

    config_watch.install()


def _watch_trainers_config() -> None:
    from . import config_watch

    config_watch.install_in_accelerate()


def _watch_launcher() -> None:
    from . import accelerate_flag

    accelerate_flag.install()
