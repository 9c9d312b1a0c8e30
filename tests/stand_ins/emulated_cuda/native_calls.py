"""The functions of native/library.cpp."""

import ctypes

_LOADED = ctypes.PyDLL(None)  # `start` has put the library among the process's own symbols
LISTENER = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64
)


def _function(name, *arguments, gives=ctypes.c_int64):
    function = getattr(_LOADED, f"emulated_{name}")
    function.argtypes, function.restype = arguments, gives
    return function


start = _function("start", LISTENER, gives=None)
stop = _function("stop", gives=None)
device_count = _function("device_count")
set_device_count = _function("set_device_count", ctypes.c_int64, gives=None)
device = _function("device")
set_device = _function("set_device", ctypes.c_int64, gives=None)
stream = _function("stream")
set_stream = _function("set_stream", ctypes.c_int64, gives=None)
next_number = _function("next_number")
block_of = _function("block_of", ctypes.c_void_p)
take_freed_block = _function("take_freed_block")
