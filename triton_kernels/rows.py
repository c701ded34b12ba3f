"""Addressing that the row kernels share.

Rows are numbered through any number of dimensions, innermost first. `sizes` holds all but the outermost. An
operand's `strides` holds its column stride, then one stride for each dimension. Outputs are dense.
"""

import triton
import triton.language as tl


@triton.jit
def follow_previous_kernel(DEPENDENT: tl.constexpr):
    """With dependent launch, a kernel starts early and must wait here before it touches memory."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def load_rows(matrix, sizes, strides, rows, cols, inside):
    """`rows` is a column of row numbers, and `cols` a row of column numbers."""
    offsets = cols.to(tl.int64) * strides[0]
    for level in tl.static_range(len(sizes)):
        offsets += (rows % sizes[level]).to(tl.int64) * strides[level + 1]
        rows //= sizes[level]
    return tl.load(matrix + (offsets + rows.to(tl.int64) * strides[len(sizes) + 1]), inside, 0)


@triton.jit
def load_vector(vector, stride, cols, width):
    return tl.load(vector + cols.to(tl.int64) * stride, cols < width, 0).to(tl.float32)


@triton.jit
def store_rows(matrix, rows, cols, width, values, inside):
    tl.store(matrix + (rows.to(tl.int64) * width + cols), values.to(matrix.dtype.element_ty), inside)
