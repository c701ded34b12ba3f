"""The steps of an online softmax, which dense and packed attention share.

For each query it keeps the `peak` of the logits so far, their `total` weight, and the weighted `sums` of
values.

If FOLDED, the logits and `peak` stay unscaled, and the scale joins the exponent's factor. Either way the peak
is subtracted first. In one multiply-add with the scale, a large peak's rounding error would be left.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.softmax import finite

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(x):
    """Near zero the quotient would cancel, and a large cap would magnify that. There it takes the series."""
    square, decay = x * x, tl.exp2(tl.abs(x) * (-2.0 * LOG2_E))
    series = ((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3
    far = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.0625, x + x * square * series, tl.where(x < 0, -far, far))


@triton.jit
def logits_of(queries, keys, scale, softcap, FOLDED: tl.constexpr, PRECISION: tl.constexpr):
    """A plain product in place of `fma` could be fused with the subtraction of the peak."""
    logits = tl.dot(queries, keys.T, input_precision=PRECISION)
    if not FOLDED:
        logits = tl.fma(logits, scale, 0.0)
    if softcap is not None:
        logits = tl.fma(tanh(logits * (1.0 / softcap)), softcap, 0.0)
    return logits


@triton.jit
def weigh(logits, total, peak, rate):
    """The weights, the factor by which the earlier ones fade, and the new total and peak."""
    top = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2((logits - finite(top)[:, None]) * rate)
    fading = tl.exp2((peak - finite(top)) * rate)
    return weights, fading, total * fading + tl.sum(weights, 1), top


@triton.jit
def add_values(sums, fading, weights, values, PRECISION: tl.constexpr):
    if values.dtype == tl.float32:  # one chain of additions through all the keys would lose too much
        sums = tl.fma(sums, fading[:, None], tl.dot(weights, values, input_precision=PRECISION))
    else:
        sums = tl.dot(weights.to(values.dtype), values, sums * fading[:, None])
    return sums


@triton.jit
def with_sink(total, peak, sink, scale, FOLDED: tl.constexpr):
    """It is infinite where the sink outweighs all keys, which gives zeros. A total of zero stays so."""
    if FOLDED:
        peak = tl.fma(peak, scale, 0.0)
    return tl.where(total == 0, 0.0, total + tl.exp2((sink.to(tl.float32) - finite(peak)) * LOG2_E))


@triton.jit
def band_of(first, last, k_length, window, BLOCK_N: tl.constexpr):
    """For the queries that line up with the keys from `first` to `last`, gives four bounds in rising order.

    Some of the queries see the keys between the outer two, and all see the whole blocks between the inner
    two.
    """
    left = tl.minimum(window[0], tl.maximum(last, 0))  # so that no sum overflows
    right = tl.minimum(window[1], tl.maximum(k_length - first, 0))
    high = tl.minimum(tl.maximum(last + right + 1, 0), k_length)
    low = tl.minimum(tl.maximum(first - left, 0), high)
    inner = tl.minimum(tl.cdiv(tl.maximum(last - left, 0), BLOCK_N) * BLOCK_N, high)
    edge = tl.maximum(tl.minimum(first + right + 1, k_length) // BLOCK_N * BLOCK_N, inner)
    return low, inner, edge, high


@triton.jit
def in_window(own, cols, window):
    return (own - cols <= window[0]) & (cols - own <= window[1])


@triton.jit
def share_of_keys(first, end, k_length, part, parts, BLOCK_N: tl.constexpr):
    """The bounds, in whole blocks, of one of `parts` equal shares of the keys from `first` to `end`."""
    low, high = first // BLOCK_N, tl.where(first < end, tl.cdiv(end, BLOCK_N), 0)
    blocks = tl.cdiv(tl.maximum(high - low, 0), parts)
    low += part * blocks
    high = tl.minimum(high, low + blocks)
    has_keys, end = low < high, tl.minimum(high * BLOCK_N, k_length)
    return tl.where(has_keys, low * BLOCK_N, 0), tl.where(has_keys, end, 0)
