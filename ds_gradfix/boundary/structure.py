"""Take a value apart into its tensors and a skeleton of plain data, and put it together again."""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable, Iterator

import torch

from ..errors import BoundaryError

MAX_DEPTH = 32
Builder = Callable[[Iterator[torch.Tensor]], Any]

TENSOR = ("tensor",)
# Scalars travel as text, which is exact, and tells 1, 1.0 and True apart where == does not.
_WRITERS: dict[type, Callable[[Any], str]] = {
    type(None): repr,
    bool: repr,
    int: hex,
    float: float.hex,
    complex: repr,
    str: str,
}
_READERS: dict[str, Callable[[str], Any]] = {
    "NoneType": {"None": None}.__getitem__,
    "bool": {"True": True, "False": False}.__getitem__,
    "int": functools.partial(int, base=16),
    "float": float.fromhex,
    "complex": complex,
    "str": str,
}
_SEQUENCES: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "list": list, "Size": torch.Size}
_MAPPINGS: dict[str, Callable[[Any], Any]] = {"dict": dict, "OrderedDict": collections.OrderedDict}


class _Uncrossable(Exception):
    def __init__(self, what: str) -> None:
        self.what, self.position = what, ""


def take_apart(value: Any, sender: str) -> tuple[Any, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []
    try:
        return _skeleton(value, tensors, 0), tensors
    except _Uncrossable as problem:
        raise BoundaryError(
            f"{sender} cannot send output{problem.position} to the next stage: it is {problem.what}. Only dense "
            "tensors, None, bool, int, float, complex and str can cross, alone or in tuples, lists and dicts."
        ) from None


def _skeleton(value: Any, tensors: list[torch.Tensor], depth: int) -> Any:
    kind = type(value)
    if isinstance(value, torch.Tensor):
        _check_dense(value)
        tensors.append(value)
        return TENSOR
    if kind in _WRITERS:
        return kind.__name__, _WRITERS[kind](value)
    if depth >= MAX_DEPTH:
        raise _Uncrossable(f"nested more than {MAX_DEPTH} deep")
    if kind in (dict, collections.OrderedDict):
        for key in value:
            if type(key) not in _WRITERS:
                raise _Uncrossable(f"a dict with a key of type {type(key).__qualname__}")
        keys = tuple(_skeleton(key, tensors, depth) for key in value)
        return kind.__name__, _children(value.items(), tensors, depth), keys
    if kind is not list and not isinstance(value, tuple):
        raise _Uncrossable(f"of type {kind.__module__}.{kind.__qualname__}")
    children = _children(enumerate(value), tensors, depth)
    if hasattr(kind, "_fields"):
        return "namedtuple", children, kind.__name__, tuple(kind._fields)
    return kind.__name__ if kind in (list, torch.Size) else "tuple", children


def _children(items: Any, tensors: list[torch.Tensor], depth: int) -> tuple[Any, ...]:
    children = []
    for key, item in items:
        try:
            children.append(_skeleton(item, tensors, depth + 1))
        except _Uncrossable as problem:
            problem.position = f"[{key!r}]{problem.position}"
            raise
    return tuple(children)


def _check_dense(tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise _Uncrossable(f"a tensor with layout {tensor.layout}")
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise _Uncrossable(f"a {'nested' if tensor.is_nested else 'meta' if tensor.is_meta else 'quantized'} tensor")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise _Uncrossable(f"of type {type(tensor).__qualname__}, whose data is not its own")


def builder(skeleton: Any, tensor_count: int) -> Builder:
    """Check a skeleton that a peer sent, once, and return the function that fills it with tensors."""
    slots: list[None] = []
    build = _builder(skeleton, slots, 0)
    if len(slots) != tensor_count:
        raise ValueError(f"it has places for {len(slots)} tensors and lists {tensor_count}")
    return build


def _builder(node: Any, slots: list[None], depth: int) -> Builder:
    kind = node[0]
    if kind == TENSOR[0]:
        slots.append(None)
        return next
    if kind in _READERS:
        scalar = _READERS[kind](node[1])
        return lambda tensors: scalar
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    children = [_builder(child, slots, depth + 1) for child in node[1]]
    if kind in _MAPPINGS:
        keys = [_READERS[name](text) for name, text in node[2]]
        if len(keys) != len(children):
            raise ValueError("a dict has more or fewer keys than values")
        return lambda tensors: _MAPPINGS[kind](zip(keys, [child(tensors) for child in children]))
    make = _named_tuple(node[2], tuple(node[3]))._make if kind == "namedtuple" else _SEQUENCES[kind]
    return lambda tensors: make([child(tensors) for child in children])


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A look-alike of the sender's class: nothing that a peer names is ever imported or called."""
    return collections.namedtuple(name, fields, rename=True)
