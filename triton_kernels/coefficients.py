"""A coefficient is a number, or a tensor with a value for each channel."""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.rows import load_vector


@triton.jit
def coefficient(tensor, given, channel, channels):
    """`given` is the tensor's stride, or else the number."""
    if tensor is None:
        value = tl.zeros(channel.shape, tl.float32) + given
    else:
        value = load_vector(tensor, given, channel, channels)
    return value
