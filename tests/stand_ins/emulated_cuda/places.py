"""Name the line of Python that some work on the device comes from."""

import functools
import os
import sys

_HERE = os.path.dirname(__file__)
_CHECKOUT = os.path.join(_HERE, "..", "..", "..")
_PLUMBING = ("/site-packages/torch/", "/deepspeed/comm/", "/deepspeed/accelerator/", "/ds_gradfix/registry/", _HERE)


@functools.lru_cache(maxsize=None)
def _short_name(path):
    """Empty for code that only passes a call on."""
    if path.startswith("<") or path.endswith("/contextlib.py") or any(part in path for part in _PLUMBING):
        return ""
    roots = [os.path.join(os.path.abspath(root), "") for root in (_CHECKOUT, *sys.path)]
    return path[max((len(root) for root in roots if path.startswith(root)), default=0) :]


def place():
    frame = sys._getframe(1)
    while frame is not None:
        if name := _short_name(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd"
