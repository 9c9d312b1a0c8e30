"""Call a function once a module has been imported."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would cost more than the whole start-up budget
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

_callbacks: dict[str, list[Callable[[], None]]] = {}
_executing: set[str] = set()


def is_imported(name: str) -> bool:
    """False while the module's body is still running."""
    return sys.modules.get(name) is not None and name not in _executing


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Run `callback` now if the module is loaded, and otherwise at the end of its import."""
    if is_imported(name):
        callback()
        return
    waiting = _callbacks.setdefault(name, [])
    if callback not in waiting:
        waiting.append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Other import hooks, such as wrapt's, restart the search from inside it.
        if name not in _callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _NotifyingLoader(spec)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(name)


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        module.__loader__ = self._spec.loader = self._loader
        _executing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _executing.discard(name)
        for callback in _callbacks.get(name, ()):
            callback()
        # Only now: if a callback raises, the import fails, and a second attempt must meet the same error.
        _callbacks.pop(name, None)


_FINDER = _Finder()
