"""What a job's steps hold and send, in figures that a machine's load does not move."""

import collections
import contextlib
import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_MATRIX_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def _floats_in(value):
    return [each for each in tree_leaves(value) if torch.is_tensor(each) and each.is_floating_point()]


class Meter(TorchDispatchMode):
    """Follows each storage of floats that an operator returns. Enter it before the model is built.

    `steps` has, for each: the `peak` of live bytes in its backward passes, the bytes that those `reduced`, and how
    many of them were `late`, since backward had nothing left to compute.
    """

    def __init__(self):
        super().__init__()
        self.steps, self._sizes, self._live, self._pass = [], {}, 0, None

    def next_step(self):
        self.steps.append(collections.Counter())

    @contextlib.contextmanager
    def backward_pass(self):
        for _ in range(2):  # what an engine's finalizers let go of is garbage only afterwards
            gc.collect()
        self._pass = collections.Counter()
        try:
            yield
        finally:
            step, found, self._pass = self.steps[-1], self._pass, None
            step["peak"] = max(step["peak"], found.pop("peak", 0))
            step.update(found)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for storage in (each.untyped_storage() for each in _floats_in(result) if not each.is_sparse):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        if self._pass is not None:
            self._pass["peak"] = max(self._pass["peak"], self._live)
            if func.namespace == "c10d" and "reduce" in func.__name__:
                size = sum(each.nbytes for each in _floats_in(args))
                self._pass.update(reduced=size, late=size)
            elif func in _MATRIX_PRODUCTS:
                self._pass["late"] = 0
        return result

    def _free(self, key):
        self._live -= self._sizes.pop(key)
