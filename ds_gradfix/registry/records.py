"""The one record that ds_gradfix keeps on an upstream object, and the typed fields in it."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Dict, Generic, TypeVar

ATTRIBUTE = "_gradfix"
Value = TypeVar("Value")


class Field(Generic[Value]):
    """What one patch remembers about each engine, optimizer or model.

    It is made at first use, so the patch can be turned on late, and dropped when the patch is turned off or the object
    is destroyed. `close` is then called with it. It must not refer to the object, or that would outlive its last use.
    """

    def __init__(
        self, owner_id: str, create: Callable[[Any], Value], close: Callable[[Value], object] | None = None
    ) -> None:
        self.owner_id, self._create, self.close = owner_id, create, close

    def of(self, holder: Any) -> Value:
        # Not getattr: engines and models pass unknown names on to the user's module.
        try:
            return holder.__dict__[ATTRIBUTE][self]
        except KeyError:
            pass
        return self.set(holder, self._create(holder))

    def get(self, holder: Any) -> Value | None:
        """None if it has not been made."""
        try:
            return holder.__dict__[ATTRIBUTE][self]
        except (KeyError, AttributeError):
            return None

    def set(self, holder: Any, value: Value) -> Value:
        if not isinstance(holder.__dict__.get(ATTRIBUTE), _Record):
            holder.__dict__[ATTRIBUTE] = _Record()
        holder.__dict__[ATTRIBUTE][self] = value
        return value

    def drop(self, holder: Any) -> None:
        record = holder.__dict__.get(ATTRIBUTE, {})
        if self in record:
            record.drop(self)


class _Record(Dict[Field[Any], Any]):
    def __init__(self) -> None:
        super().__init__()
        _records[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # a copy or a pickle of the object starts afresh, and loads without ds_gradfix

    def drop(self, field: Field[Any]) -> None:
        value = self.pop(field)
        if field.close is not None:
            field.close(value)


_records: weakref.WeakValueDictionary[int, _Record] = weakref.WeakValueDictionary()


def drop_fields_of(owner_id: str) -> None:
    """From every object's record."""
    for record in list(_records.values()):
        for field in [field for field in record if field.owner_id == owner_id]:
            record.drop(field)


def drop_record(holder: Any) -> None:
    record = getattr(holder, "__dict__", {}).pop(ATTRIBUTE, {})
    for field in list(record):
        record.drop(field)
