"""Guards in an OpenCL device's memory. Those around a tensor on the host cannot show what a kernel did."""

import contextlib
from unittest import mock

import numpy as np

from fused_vendor.backends.opencl.calls import BoundKernel
from fused_vendor.backends.opencl.driver import Device

MARGIN = 2**16  # bytes, and a multiple of any device's alignment
NAN_BYTE = 0xFF  # in fp16 and in fp32


@contextlib.contextmanager
def guarded_buffers(kernels):
    """Each buffer starts as NaN between two margins. It adds the kernels that run to the set `kernels`."""
    wholes, real_download = [], BoundKernel.download

    def allocate(device, size):
        filled = np.full(size + 2 * MARGIN, NAN_BYTE, np.uint8)
        # With COPY_HOST_PTR, a driver may move only the middle to the device.
        wholes.append(device.cl.Buffer(device.context, device.cl.mem_flags.READ_WRITE, filled.size))
        device.cl.enqueue_copy(device.queue, wholes[-1], filled)
        return wholes[-1].get_sub_region(MARGIN, size)

    def download(bound, *arguments):
        result, device = real_download(bound, *arguments), bound.device
        kernels.add(f"{bound.call.entry[1]}-{bound.call.defines}")
        while wholes:
            whole = wholes.pop()
            device.cl.enqueue_copy(device.queue, found := np.empty(whole.size, np.uint8), whole)
            margins = np.concatenate([found[:MARGIN], found[-MARGIN:]])
            assert (margins == NAN_BYTE).all(), "it wrote outside a result"
        return result

    with (
        mock.patch.object(Device, "allocate", allocate),
        mock.patch.object(BoundKernel, "download", download),
    ):
        yield
