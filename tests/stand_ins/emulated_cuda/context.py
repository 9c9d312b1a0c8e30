"""Whether this process has started CUDA. As on a GPU, the children that it forks afterwards cannot."""

import functools
import os

_started_in = None  # a process id


def is_started():
    return _started_in == os.getpid()


def is_in_bad_fork():
    return _started_in not in (None, os.getpid())


def start():
    global _started_in
    if is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    _started_in = os.getpid()


def forget():
    """For the tests' own ranks, which are forked from a process that may have asked a device for something."""
    global _started_in
    _started_in = None


def starting(function):
    @functools.wraps(function)
    def started(*args, **kwargs):
        start()
        return function(*args, **kwargs)

    return started
