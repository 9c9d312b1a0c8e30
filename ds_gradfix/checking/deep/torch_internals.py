"""Every private name of torch that the deep check needs. Ask `missing` before anything else here."""

from __future__ import annotations

import contextlib
import importlib
import operator
import sys
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch
from torch.autograd import forward_ad

from ...registry import Edits

Node = Any  # of autograd's graph
_torch: Any = torch
_NEEDED = (
    "_C.DisableTorchFunction",
    "_C.ScriptFunction",
    "_C.ScriptMethod",
    "_C._DisableAutocast",
    "_C._DisableTorchDispatch",
    "_C._are_functorch_transforms_active",
    "_C._autograd._get_current_graph_task_keep_graph",
    "_C._current_autograd_node",
    "_C._len_torch_dispatch_stack",
    "_C._len_torch_function_stack",
    "_C._pop_torch_function_stack",
    "_C._push_on_torch_function_stack",
    "Tensor._backward_hooks",
    "Tensor._base",
    "Tensor._version",
    "_GLOBAL_DEVICE_CONTEXT",
    "_VF._make_dual",
    "_dynamo.eval_frame.set_skip_guard_eval_unsafe",
    "_ops.OpOverload",
    "_ops.OpOverloadPacket",
    "autograd.Variable._execution_engine.run_backward",
    "autograd._get_sequence_nr",
    "autograd.forward_ad._set_fwd_grad_enabled",
    "autograd.function._SingleLevelFunction",
    "compiler.set_stance",
    "nn.attention.sdpa_kernel",
)
_RUN_BACKWARD = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable")


def missing() -> str:
    """The first name that this torch lacks, if there is one."""
    for module in ("_dynamo.eval_frame", "nn.attention"):
        with contextlib.suppress(ImportError):
            importlib.import_module(f"torch.{module}")
    for name in _NEEDED:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            return f"torch.{name}"
    return ""


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def hooks_on(leaf: torch.Tensor) -> dict[int, Any]:
    """By their handles' ids, in the order in which they run."""
    return leaf._backward_hooks or {}


def next_node_number() -> int:
    return int(_torch.autograd._get_sequence_nr())


def number_of(node: Node) -> int:
    return int(node._sequence_nr())


def current_node() -> Node:
    return _torch._C._current_autograd_node()


def keeps_graph() -> bool:
    return bool(_torch._C._autograd._get_current_graph_task_keep_graph())


is_in_a_transform: Callable[[], bool] = getattr(_torch._C, "_are_functorch_transforms_active", bool)


def namespace_of(function: Any) -> str:
    """Of an operator under `torch.ops`. Empty for any other function."""
    if isinstance(function, _torch._ops.OpOverload):
        function = function.overloadpacket
    is_an_operator = isinstance(function, _torch._ops.OpOverloadPacket)
    return str(function._qualified_op_name.partition("::")[0]) if is_an_operator else ""


def unseen() -> list[ContextManager[Any]]:
    """Under all of these, an operation escapes autograd, autocast and the job's own modes."""
    contexts = [_torch._C.DisableTorchFunction(), torch.no_grad(), _torch._C._DisableAutocast()]
    if _torch._C._len_torch_dispatch_stack():  # selective checkpointing counts the operators that it sees
        contexts.append(_torch._C._DisableTorchDispatch())
    return contexts


@contextlib.contextmanager
def forward_mode() -> Iterator[Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]:
    """Gives the function that pairs a tensor with its tangent. It works in a custom Function's forward too."""
    with forward_ad.dual_level() as level, forward_ad._set_fwd_grad_enabled(True):
        # The public `make_dual` would first compile torch's decompositions with TorchScript.
        yield lambda tensor, tangent: _torch._VF._make_dual(tensor, tangent, level=level)


def set_mode(mode: Any, is_on: bool) -> bool:
    """On this thread. Returns whether it was on. It lies beneath the script's modes, which pop whatever is on top."""
    stack = [_torch._C._pop_torch_function_stack() for _ in range(_torch._C._len_torch_function_stack())][::-1]
    others = [each for each in stack if each is not mode]
    place = int(getattr(_torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) in others[:1])  # which must be lowest
    for each in [*others[:place], *[mode] * is_on, *others[place:]]:
        _torch._C._push_on_torch_function_stack(each)
    return len(others) < len(stack)


def intercept_functions(edits: Edits, handler: Callable[..., Any]) -> None:
    """Calls `handler(kind, apply, args, kwargs)`. It sits beneath `Function.apply`, so aliases of that get here too."""
    beneath = _torch.autograd.function._SingleLevelFunction

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        return handler(kind, super(beneath, kind).apply, args, kwargs)  # type: ignore[misc]

    edits.set(beneath, "apply", classmethod(apply))


class _Engine:
    def __init__(self, real: Any, around: Callable[..., ContextManager[None]]) -> None:
        self._real, self._around = real, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_RUN_BACKWARD, args), **kwargs)
        is_whole = bool(given.get("accumulate_grad")) and not given.get("inputs")
        with self._around(given["tensors"], given["grad_tensors"], is_whole):
            return self._real.run_backward(*args, **kwargs)


def intercept_passes(
    edits: Edits, around: Callable[[Sequence[Any], Sequence[Any], bool], ContextManager[None]]
) -> None:
    """`around` gets the roots, their gradients, and whether all leaves get theirs. Megatron calls the engine itself."""
    variable = _torch.autograd.Variable
    edits.set(variable, "_execution_engine", _Engine(variable._execution_engine, around))


def intercept_scripted_calls(edits: Edits, handler: Callable[..., Any]) -> None:
    """Calls `handler(original, scripted, *args, **kwargs)`."""
    for kind in (_torch._C.ScriptFunction, _torch._C.ScriptMethod):
        intercept_method(edits, kind, "__call__", handler)


def intercept_method(edits: Edits, kind: type, name: str, handler: Callable[..., Any]) -> None:
    original = getattr(kind, name)
    edits.set(kind, name, lambda *args, **kwargs: handler(original, *args, **kwargs))


def intercept_compiled_calls(edits: Edits, on_enter: Callable[[Any], None], on_exit: Callable[[Any], None]) -> None:
    """They get the arguments and the result, at moments when dynamo traces nothing and tests no guard."""
    module = _torch._dynamo.eval_frame
    original = module.set_skip_guard_eval_unsafe  # what a compiled function calls first, and last

    def note(value: bool) -> Any:
        frame = sys._getframe(1)
        if "prior_skip_guard_eval_unsafe" in frame.f_locals:
            on_exit(frame.f_locals.get("result"))
        elif "args" in frame.f_locals:
            on_enter((frame.f_locals["args"], frame.f_locals["kwargs"]))
        return original(value)

    edits.set(module, "set_skip_guard_eval_unsafe", note)
