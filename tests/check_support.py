"""What the tests of the check share."""

import gc
import importlib
import logging
from logging.handlers import BufferingHandler

from support import require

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
