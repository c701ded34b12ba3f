"""The state of CUDA in the calling thread, where torch has no way to set it."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator

CU_STREAM_CAPTURE_MODE_RELAXED = 2

_thread = threading.local()


@functools.cache
def _driver() -> ctypes.CDLL:
    """cuda.bindings would first probe for every function that it knows, which compute-sanitizer reports."""
    return ctypes.CDLL("libcuda.so.1")


def ensure_context(device_index: int) -> None:
    """A new thread has no CUDA context until it calls the runtime, and the driver's calls need one.

    A context that is current already stays, since it may be a green one: a share of the GPU.
    """
    if getattr(_thread, "has_context", False):
        return
    context, device = ctypes.c_void_p(), ctypes.c_int()
    _driver().cuCtxGetCurrent(ctypes.byref(context))
    if not context:
        _driver().cuDeviceGet(ctypes.byref(device), device_index)
        _driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        _driver().cuCtxSetCurrent(context)
    _thread.has_context = True


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate without ending a graph's capture, as a library does to set itself up."""
    mode = ctypes.c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
