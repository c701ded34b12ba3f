"""activation(x + bias) + residual, a tile at a time."""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.activations import activate
from fused_vendor.triton_kernels.rows import follow_previous_kernel, load_rows, load_vector, store_rows


@triton.jit
def bias_act(
    x, bias, residual, out, row_count, width, sizes, x_strides, other_strides, bias_stride,
    ACTIVATION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr, DEPENDENT: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    tiles_per_row = tl.cdiv(width, COLS)
    rows = tl.program_id(0) // tiles_per_row * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(0) % tiles_per_row * COLS + tl.arange(0, COLS)[None, :]
    inside = (rows < row_count) & (cols < width)
    follow_previous_kernel(DEPENDENT)
    values = load_rows(x, sizes, x_strides, rows, cols, inside).to(tl.float32)
    if residual is not None:
        addend = load_rows(residual, sizes, other_strides, rows, cols, inside)
    if bias is not None:
        values += load_vector(bias, bias_stride, cols, width)
    values = activate(values, ACTIVATION, PRECISE, PTX)
    if residual is not None:
        values += addend.to(tl.float32)
    store_rows(out, rows, cols, width, values, inside)
