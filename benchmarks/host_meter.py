"""Three ways to measure what a piece of a job costs the host. Each would distort the others, so each needs a run."""

import collections
import cProfile
import gc
import pstats
import time
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found, self._held, self._sizes = collections.Counter(), 0, {}
        gc.collect()
        self._hold(each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.found["operators"] += 1
        self.found["waits"] += operator is torch.ops.aten._local_scalar_dense.default
        if operator.namespace == "c10d":
            self.found["sent"] += sum(each.nbytes for each in tree_leaves(args) if torch.is_tensor(each))
        self._hold(filter(torch.is_tensor, tree_leaves(result)))
        self.found["peak"] = max(self.found["peak"], self._held)
        return result

    def _hold(self, tensors):
        for storage in (each.untyped_storage() for each in tensors if each.layout == torch.strided):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))

    def _release(self, key):
        self._held -= self._sizes.pop(key)


def torch_work(action):
    """Operators, views included; reads of a tensor's values; bytes given to collectives; the most bytes held."""
    mode, to_list = _Operators(), torch.Tensor.tolist

    def counted(tensor):
        mode.found["waits"] += 1
        return to_list(tensor)

    with mock.patch.object(torch.Tensor, "tolist", counted), mode:
        action()
    return dict(mode.found)


def calls(action):
    """Of Python's functions and of built-in ones."""
    profile = cProfile.Profile()
    profile.runcall(action)
    return {"calls": pstats.Stats(profile).total_calls}


def cpu_time(action):
    start = time.thread_time()
    action()
    return {"CPU": time.thread_time() - start}
