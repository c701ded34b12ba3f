"""An RMSNorm of each head or ACROSS them all, and then a rotary embedding of a head's first TURNED features.

A program holds ROWS heads of one token, so it reads that token's cosines and sines once. `strides` has the
batch's and the token's for each of x, cos and sin, and then x's for a head.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.rows import follow_previous_kernel, store_rows


@triton.jit
def load_weighted(x, weight, cols, inside):
    """The features as they are, and times the norm's weight."""
    values = tl.load(x + cols, inside, 0).to(tl.float32)
    return values, values if weight is None else values * tl.load(weight + cols, inside, 0).to(tl.float32)


@triton.jit
def normed_rotary(
    x, weight, cos, sin, out, strides, length, eps, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    TURNED: tl.constexpr, ACROSS: tl.constexpr, INTERLEAVED: tl.constexpr, DEPENDENT: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token, heads = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS * ROWS + tl.arange(0, ROWS)[:, None]
    batch, position = (token // length).to(tl.int64), (token % length).to(tl.int64)
    cols = tl.arange(0, COLS)[None, :]
    inside, is_turned = (heads < HEADS) & (cols < WIDTH), cols < TURNED
    x += batch * strides[0] + position * strides[1] + heads.to(tl.int64) * strides[6]
    if weight is not None:
        weight += heads * (WIDTH if ACROSS else 0)
    follow_previous_kernel(DEPENDENT)
    given, values = load_weighted(x, weight, cols, inside)
    if INTERLEAVED:
        first, second = values.reshape(ROWS, COLS // 2, 2).split()
        partners = tl.join(-second, first).reshape(ROWS, COLS)
    else:  # these come from the cache
        HALF: tl.constexpr = TURNED // 2
        _, above = load_weighted(x, weight, cols + HALF, inside & (cols < HALF))
        _, below = load_weighted(x, weight, cols - HALF, inside & (cols >= HALF) & is_turned)
        partners = below - above
    cosines = tl.load(cos + (batch * strides[2] + position * strides[3]) + cols, is_turned, 0).to(tl.float32)
    sines = tl.load(sin + (batch * strides[4] + position * strides[5]) + cols, is_turned, 0).to(tl.float32)
    values = tl.where(is_turned, values * cosines + partners * sines, values)
    if weight is not None:
        if ACROSS:
            values *= tl.rsqrt(tl.sum(given * given) / (HEADS * WIDTH) + eps)
        else:
            values *= tl.rsqrt(tl.sum(given * given, 1, keep_dims=True) / WIDTH + eps)
    store_rows(out, token.to(tl.int64) * HEADS + heads, cols, WIDTH, values, inside)
