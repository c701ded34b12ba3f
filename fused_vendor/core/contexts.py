"""The state of CUDA in the calling thread, where torch has no way to set it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

_thread = threading.local()


def ensure_context(device_index: int) -> None:
    """A new thread has no CUDA context until it calls the runtime, and the driver's calls need one.

    A context that is current already may be a green one, and stays.
    """
    if getattr(_thread, "has_context", False):
        return
    from cuda.bindings import driver

    if not int(driver.cuCtxGetCurrent()[1]):
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(device_index)[1])[1])
    _thread.has_context = True


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate without ending a graph's capture, as a library does to set itself up."""
    from cuda.bindings import driver

    _, mode = driver.cuThreadExchangeStreamCaptureMode(
        driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    )
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)
