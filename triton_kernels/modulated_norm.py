"""A norm whose weight and bias differ from one batch to the next: a diffusion block's scale and shift.

A program takes one row. It finds that row's two vectors, and the rest is the plain norm.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.norm import norm


@triton.jit
def modulated_norm(
    x, weight, bias, out, row_count, length, batch_strides, width, sizes, x_strides, weight_stride,
    bias_stride, eps, CENTRED: tl.constexpr, REFINED: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr,
    DEPENDENT: tl.constexpr, COLS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    batch = ((tl.num_programs(0) - 1 - tl.program_id(0)) // length).to(tl.int64)  # `norm` walks backwards
    if weight is not None:
        weight += batch * batch_strides[0]
    if bias is not None:
        bias += batch * batch_strides[1]
    norm(
        x, None, weight, bias, out, None, row_count, width, sizes, x_strides, None, weight_stride,
        bias_stride, eps, CENTRED, REFINED, None, PRECISE, PTX, DEPENDENT, 1, COLS, CHUNKS,
    )  # fmt: skip
