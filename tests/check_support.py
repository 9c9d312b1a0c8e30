"""What the tests of the check share."""

import gc
import importlib
import logging
import weakref
from logging.handlers import BufferingHandler

import torch
from support import require
from torch.utils._pytree import tree_flatten

from ds_gradfix.fixes import DEEPSPEED, MEGATRON

_MODULES = {
    DEEPSPEED.name: ("ds_gradfix.checking.deepspeed",),
    MEGATRON.name: ("ds_gradfix.checking.megatron", "megatron.core.optimizer"),
}


def require_check(framework):
    """Also loads what each forked rank would otherwise import for itself."""
    require(framework)
    for module in ("ds_gradfix.checking.start", *_MODULES[framework.name]):
        importlib.import_module(module)
    gc.freeze()


def check_log():
    """Call the result for the messages that the check has logged since."""
    handler = BufferingHandler(1000)
    logging.getLogger("ds_gradfix").addHandler(handler)
    return lambda: [text for record in handler.buffer if "check: " in (text := record.getMessage())]


class _Tag:
    pass


def live_graph_nodes():
    """Call the result for the number of module outputs, made since, whose autograd nodes are still in memory."""
    tags = weakref.WeakSet()

    def tag(module, inputs, outputs):
        for output in tree_flatten(outputs)[0]:
            if getattr(output, "grad_fn", None) is not None:
                tags.add(output.grad_fn.metadata.setdefault(_Tag, _Tag()))

    def count():
        gc.collect()
        return len(tags)

    torch.nn.modules.module.register_module_forward_hook(tag)
    return count
