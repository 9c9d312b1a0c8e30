"""The ways in: the import, the config flag, the environment and explicit calls. All of them drive one registry."""

from __future__ import annotations

from typing import Any, Collection, Mapping

import _ds_gradfix_boot
from _ds_gradfix_boot.import_hook import is_imported, when_imported

from ..fixes import DEEPSPEED, FRAMEWORKS
from ..registry import PatchStatus, Registry, Selection, activity
from . import settings
from .announce import Announcer
from .checks import Checks
from .compiler import DYNAMO, keep_compiler_out

REGISTRY = Registry(FRAMEWORKS, is_imported)
_announcer = Announcer(REGISTRY)


def known_ids() -> list[str]:
    return [patch.id for _, patch in REGISTRY.all_patches()]


CHECKS = Checks(REGISTRY, known_ids)


def apply(*, enable: Collection[str] = (), disable: Collection[str] = (), strict: bool = False) -> None:
    """Turn on the default patches and those in `enable`, except those in `disable`; replaces any earlier choice.

    A framework that is not imported yet is patched when it is. With `strict`, a patch that is needed but cannot be
    applied, or that is off only because one that it requires is, raises `PatchError`.
    """
    wanted = settings.parse({"enable": enable, "disable": disable, "strict": strict}, "apply()", known_ids)
    _select(settings.selection(wanted, "apply()", known_ids))


def revert() -> None:
    """Undo every patch, and patch no framework that is imported later."""
    _select(Selection(off_because="turned off by revert()"))


def status() -> list[PatchStatus]:
    """The state of every patch, and the reason for it. Imports no framework."""
    REGISTRY.look_for_bypasses()
    return REGISTRY.status()


def switch_on() -> None:
    """What `import ds_gradfix` does."""
    _ds_gradfix_boot.join_any_trial()  # first, since a stock trial keeps the patches off
    revert() if _ds_gradfix_boot.loaded_to_check else apply()
    _ds_gradfix_boot.start()  # the .pth file has not run in a checkout, or under `pip install --target`
    activity.on_first_step.append(_report_bypasses)
    when_imported(DYNAMO, keep_compiler_out)
    for framework in FRAMEWORKS:
        if not is_imported(framework.module):
            when_imported(framework.module, _framework_imported)


def select_by_flag(flag: Mapping[str, Any]) -> settings.Settings | None:
    """An empty flag leaves the selection as it is."""
    wanted = None if settings.forced_off() else settings.from_flag(flag, known_ids)
    if wanted is not None:
        _select(settings.selection(wanted, "the DeepSpeed config", known_ids))
    return wanted


def follow_flag(flag: Mapping[str, Any], config: Mapping[str, Any] | None = None) -> None:
    """Called for each config that DeepSpeed parses."""
    if settings.forced_off():
        return
    wanted = select_by_flag(flag)
    CHECKS.watch(is_asked_for=wanted is not None and bool(wanted.audit or wanted.check))
    _announcer.note_use(DEEPSPEED, config)


def _select(selection: Selection) -> None:
    REGISTRY.select(selection)
    CHECKS.watch()
    _announcer.follow_selection()


def _report_bypasses(*objects: Any) -> None:
    REGISTRY.look_for_bypasses(*objects)
    _announcer.follow_selection()
    REGISTRY.enforce_strictness()


def _framework_imported() -> None:
    _select(REGISTRY.selection)
