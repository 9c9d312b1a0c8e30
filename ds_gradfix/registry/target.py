"""An upstream function, named by a string so that naming it imports nothing."""

from __future__ import annotations

import importlib
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, Callable, Iterable, Mapping, Sequence

from . import shape
from .places import package_of
from .states import Conflict, Unrecognised


class Target:
    """`path` is "package.module:function" or "package.module:Class.method"."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._module, _, inside = path.partition(":")
        *self._classes, self.name = inside.split(".")
        self._as_probed: list[FunctionType] = []

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.path!r})"

    def owner(self) -> Any:
        """The module or class that holds the function."""
        try:
            found: Any = importlib.import_module(self._module)
            for name in self._classes:
                found = getattr(found, name)
        except (ImportError, AttributeError) as error:
            raise Unrecognised(f"{self.path} does not exist: {error}") from None
        return found

    def exists(self) -> bool:
        try:
            return callable(getattr(self.owner(), self.name, None))
        except Unrecognised:
            return False

    def own_code(self) -> list[FunctionType]:
        """The framework's own layers of the function, outermost first, without anybody's wrappers."""
        self._as_probed = shape.own_layers(self.owner(), self.name)
        return self._as_probed

    def beneath_outsiders(self) -> FunctionType | None:
        """The function as the framework defined it, if another package has wrapped it since."""
        owner = self.owner()
        if self.name not in vars(owner) or shape.outsider(getattr(owner, self.name), package_of(owner)) is None:
            return None
        try:
            return self.own_code()[0]
        except Conflict:
            return None

    def words(self) -> set[str]:
        """The attributes, globals, variables, keywords and strings that the framework's own code uses."""
        return shape.words_of(self.own_code())

    def operands(self) -> list[Any]:
        """The names and constants of the innermost layer, in the order of its instructions."""
        import dis

        values = [instruction.argval for instruction in dis.get_instructions(self.own_code()[-1])]
        return [item for value in values for item in (value if isinstance(value, tuple) else (value,))]

    def compares_with_none(self, variable: str) -> bool:
        """Whether the innermost layer tests `variable is None`, or `is not None`."""
        import dis

        code = list(dis.get_instructions(self.own_code()[-1]))
        return any(
            "LOAD_FAST" in load.opname
            and (load.argval[-1] if isinstance(load.argval, tuple) else load.argval) == variable
            and (test.opname.endswith("_NONE") or (test.argrepr == "None" and after.opname in ("IS_OP", "COMPARE_OP")))
            for load, test, after in zip(code, code[1:], code[2:])
        )

    def parameters(self) -> list[str]:
        return shape.parameters_of(self.own_code())

    def used(self, word: str) -> bool:
        """For handlers: whether the code used the word when a probe last read it."""
        return word in shape.words_of(self._as_probed or self.own_code())

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any], after: int = 0) -> dict[str, Any]:
        """For handlers: a call's arguments, whose positions differ between releases. `args` lack the first `after`."""
        return dict(zip(shape.parameters_of(self._as_probed or self.own_code())[after:], args), **kwargs)

    def try_on(self, **attributes: Any) -> Callable[..., Any]:
        """The framework's own method, bound to a stand-in for its object, to try it on a tiny input."""
        return MethodType(self.own_code()[-1], SimpleNamespace(**attributes))

    def expect(
        self,
        *,
        uses: Iterable[str] = (),
        lacks: Iterable[str] = (),
        takes: Iterable[str] = (),
        starts_with: Sequence[str] = (),
    ) -> None:
        """Raise `Unrecognised` unless it has this shape. `starts_with` is for parameters passed on by position."""
        shape.expect(self.owner(), self.name, uses=uses, lacks=lacks, takes=takes)
        if self.parameters()[: len(starts_with)] != list(starts_with):
            raise Unrecognised(f"the parameters of {self.name} do not start with {', '.join(starts_with)}")
