"""Batch norm on a matrix whose rows are positions and whose columns are channels, in either layout.

Batch statistics take two launches more: each span of rows gets its own moments, which are then merged in a
fixed order.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.activations import activate
from fused_vendor.triton_kernels.gemm import load_block, store_block, tile_corner
from fused_vendor.triton_kernels.rows import load_vector


@triton.jit
def merged_moments(counts, means, squares):
    """Of all rows together. `squares` are sums of squared deviations."""
    count = tl.sum(counts, 0, keep_dims=True)
    mean = tl.sum(counts * means, 0, keep_dims=True) / count
    mean += tl.sum(counts * (means - mean), 0, keep_dims=True) / count  # what the first sum rounded away
    return mean, tl.sum(squares + counts * (means - mean) * (means - mean), 0, keep_dims=True)


@triton.jit
def span_moments(x, means, squares, pivots, strides, m, n, span, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Means are about a pivot, the first rows' mean. Rounding a large one would show in a small variance."""
    part, col = tile_corner(tl.program_id(0), tl.cdiv(m, span), n, 1, COLS, 1)
    end = part * span + tl.minimum(span, m - part * span)
    leading = load_block(x, strides, 0, col, m, n, ROWS, COLS).to(tl.float32)
    pivot = tl.sum(leading, 0, keep_dims=True) / tl.minimum(m, ROWS)
    # Where the values spread further than their mean, a pivot would only add a rounding to that small mean.
    power = tl.sum(leading * leading, 0, keep_dims=True) / tl.minimum(m, ROWS)
    pivot = tl.where(2 * pivot * pivot > power, pivot, 0.0)
    count = tl.zeros((ROWS, 1), tl.float32)
    mean = tl.zeros((ROWS, COLS), tl.float32)
    square = tl.zeros((ROWS, COLS), tl.float32)
    # Welford's update in each lane.
    for step in tl.range(tl.cdiv(end - part * span, ROWS), num_stages=3):
        row = part * span + step * ROWS
        values = load_block(x, strides, row, col, m, n, ROWS, COLS).to(tl.float32) - pivot
        present = row + tl.arange(0, ROWS)[:, None] < end
        count += present.to(tl.float32)
        change = tl.where(present, values - mean, 0.0)
        mean += change * (1.0 / (step + 1))
        square += change * (values - mean)
    mean, square = merged_moments(count, mean, square)
    store_block(means, (n, 1), part, col, part + 1, n, mean)
    store_block(squares, (n, 1), part, col, part + 1, n, square)
    store_block(pivots, (n, 1), part, col, 1, n, pivot)


@triton.jit
def store_updated(new, running, stride, batch, momentum, cols, n):
    if running is not None:
        batch = (1.0 - momentum) * load_vector(running, stride, cols, n) + momentum * batch
    tl.store(new + cols, batch.to(new.dtype.element_ty), cols < n)


@triton.jit
def batch_moments(
    means, squares, pivots, running_mean, running_var, mean, var, new_mean, new_var, strides, m, n, span,
    momentum, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    col = tl.program_id(0) * COLS
    parts = tl.cdiv(m, span)
    counts = tl.maximum(0, tl.minimum(span, m - tl.arange(0, ROWS)[:, None].to(tl.int64) * span))
    batch_mean, square = merged_moments(
        counts.to(tl.float32),
        load_block(means, (n, 1), 0, col, parts, n, ROWS, COLS),
        load_block(squares, (n, 1), 0, col, parts, n, ROWS, COLS),
    )
    cols = col + tl.arange(0, COLS)[None, :]
    batch_mean += load_vector(pivots, 1, cols, n)
    tl.store(mean + cols, batch_mean, cols < n)
    tl.store(var + cols, square / m, cols < n)
    store_updated(new_mean, running_mean, strides[0], batch_mean, momentum, cols, n)
    store_updated(new_var, running_var, strides[1], square / (m - 1), momentum, cols, n)


@triton.jit
def batch_norm(
    x, mean, var, weight, bias, out, new_mean, new_var, strides, m, n, eps,
    ACTIVATION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr,
):  # fmt: skip
    row, col = tile_corner(tl.program_id(0), m, n, ROWS, COLS, 1)
    values = load_block(x, strides[0], row, col, m, n, ROWS, COLS).to(tl.float32)
    cols = col + tl.arange(0, COLS)  # as a row of the block, each thread would load them many times over
    centre, spread = load_vector(mean, strides[1], cols, n), load_vector(var, strides[2], cols, n)
    gain = tl.rsqrt(spread + eps)
    if weight is not None:
        gain *= load_vector(weight, strides[3], cols, n)
    values = (values - centre[None, :]) * gain[None, :]
    if bias is not None:
        values += load_vector(bias, strides[4], cols, n)[None, :]
    store_block(out, strides[5], row, col, m, n, activate(values, ACTIVATION, PRECISE, PTX))
    if new_mean is not None:
        tl.store(new_mean + cols, centre.to(new_mean.dtype.element_ty), (cols < n) & (row == 0))
        tl.store(new_var + cols, spread.to(new_var.dtype.element_ty), (cols < n) & (row == 0))
