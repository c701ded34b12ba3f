"""x * cos + partners * sin, where a feature's partner is the other one of its pair, negated for the first.

Rows are numbered through three dimensions, in the order that the dense result has them. The strides have an
entry for each of x, cos and sin.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.rows import follow_previous_kernel, store_rows


@triton.jit
def load_features(tensor, row_strides, col_stride, sizes, rows, cols, inside):
    offsets = cols.to(tl.int64) * col_stride + (rows % sizes[2]).to(tl.int64) * row_strides[2]
    offsets += (rows // sizes[2] % sizes[1]).to(tl.int64) * row_strides[1]
    offsets += (rows // sizes[2] // sizes[1]).to(tl.int64) * row_strides[0]
    return tl.load(tensor + offsets, inside, 0).to(tl.float32)


@triton.jit
def rotary(
    x, cos, sin, out, row_strides, col_strides, sizes, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr,
    DEPENDENT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    # With halves, a thread holds the same columns of both.
    PARTS: tl.constexpr = 1 if INTERLEAVED else 2
    cols = tl.arange(0, COLS // PARTS)[None, :]
    inside = (rows < sizes[0] * sizes[1] * sizes[2]) & (cols < WIDTH // PARTS)
    follow_previous_kernel(DEPENDENT)
    values = (load_features(x, row_strides[0], col_strides[0], sizes, rows, cols, inside),)
    if INTERLEAVED:
        first, second = values[0].reshape(ROWS, COLS // 2, 2).split()
        partners = (tl.join(-second, first).reshape(ROWS, COLS),)
    else:
        values += (load_features(x, row_strides[0], col_strides[0], sizes, rows, WIDTH // 2 + cols, inside),)
        partners = (-values[1], values[0])
    for part in tl.static_range(PARTS):
        own = part * (WIDTH // 2) + cols
        cosines = load_features(cos, row_strides[1], col_strides[1], sizes, rows, own, inside)
        sines = load_features(sin, row_strides[2], col_strides[2], sizes, rows, own, inside)
        store_rows(out, rows, own, WIDTH, values[part] * cosines + partners[part] * sines, inside)
