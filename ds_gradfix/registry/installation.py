"""The patches of one framework that are in place."""

from __future__ import annotations

from typing import Any, Sequence

from . import activity
from .chains import Chains, in_order
from .edits import Edits
from .events import Listener
from .patch import Framework, Patch
from .recognise import Recognition, handlers_for_this_release, listeners_for_this_release, recognition_from
from .records import drop_fields_of
from .seam import Handler, Seam


class Installation:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._chains = Chains()
        self._handlers: dict[str, list[Handler]] = {}  # of the patches, and of what they share
        self._listeners: dict[str, list[Listener]] = {}
        self._edits: dict[str, Edits] = {}

    def holds(self, patch: Patch) -> bool:
        return patch.id in self._edits

    def change_to(self, patches: Sequence[Patch]) -> dict[str, Recognition]:
        """If a patch's `install` fails, returns what that shows. The caller then tries again without the patch."""
        for patch_id in reversed([held for held in self._edits if held not in {patch.id for patch in patches}]):
            self._edits.pop(patch_id).undo()
        parts = {part.id: part for patch in patches for part in patch.parts}
        for part_id in self._handlers.keys() - parts.keys():
            del self._handlers[part_id]
            drop_fields_of(part_id)
        for part_id in [part_id for part_id in parts if part_id not in self._handlers]:
            self._handlers[part_id] = handlers_for_this_release(parts[part_id])
        self._chains.rebuild(self._handlers)
        self._change_listeners(patches)
        activity.note_applied(self._framework.name, {patch.id: patch.protocol for patch in patches})
        for patch in patches:
            if not self.holds(patch) and (failure := self._install(patch)):
                return {patch.id: failure}
        return {}

    def bypassed(self, objects: Sequence[Any]) -> dict[str, str]:
        """For each patch that is in place and has lost one of its seams, why."""
        lost = self._chains.bypasses(objects)
        return {patch_id: lost[seam] for patch_id in self._edits for seam in self._seams_of(patch_id) if seam in lost}

    def _seams_of(self, patch_id: str) -> list[Seam]:
        listened_to = (seam for listener in self._listeners[patch_id] for seam in listener.event.seams)
        return [*(handler.seam for handler in self._handlers[patch_id]), *listened_to]

    def _change_listeners(self, patches: Sequence[Patch]) -> None:
        before, known = in_order(self._listeners), self._listeners
        self._listeners = {p.id: known[p.id] if p.id in known else listeners_for_this_release(p) for p in patches}
        for event, entries in {**dict.fromkeys(before, ()), **in_order(self._listeners)}.items():
            event.change_to([listener for _, listener in entries])

    def _install(self, patch: Patch) -> Recognition | None:
        edits = Edits()
        try:
            if patch.install is not None:
                patch.install(edits)
        except BaseException as error:
            edits.undo()
            if isinstance(error, Exception):
                return recognition_from(error)
            raise
        self._edits[patch.id] = edits
        return None
