"""The backward passes of bias_act, the norms and softmax. Every matrix is dense, and a row fits in COLS."""

import triton
import triton.language as tl


@triton.jit
def gate_slope(x, logit, logit_slope):
    """Of x * sigmoid(logit)."""
    sigmoid = tl.sigmoid(logit)
    spread = sigmoid * (1.0 - sigmoid)
    return sigmoid + tl.where(spread == 0.0, 0.0, x * spread * logit_slope)  # or 0 could meet infinity


@triton.jit
def through_activation(grad, x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        grad *= 0.5 * (1.0 + tl.erf(0.70710678119 * x)) + 0.39894228040 * x * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        grad *= gate_slope(
            x, x * (1.59576912161 + 0.0713548162726 * x * x), 1.59576912161 + 0.214064448818 * x * x
        )
    elif ACTIVATION == "quick_gelu":
        grad *= gate_slope(x, 1.702 * x, 1.702)
    elif ACTIVATION == "silu":
        grad *= gate_slope(x, x, 1.0)
    elif ACTIVATION == "relu":
        grad = tl.where(x <= 0.0, 0.0, grad)
    else:
        tl.static_assert(ACTIVATION is None, "this activation has no branch in through_activation")
    return grad


@triton.jit
def load(matrix, offsets, inside):
    return tl.load(matrix + offsets, inside, 0.0).to(tl.float32)


@triton.jit
def bias_act_backward(
    grad, x, bias, x_grad, bias_parts, rows, width, ACTIVATION: tl.constexpr, COLS: tl.constexpr
):
    """Each program takes one block of columns, in every `parts`-th row."""
    blocks = tl.cdiv(width, COLS)
    part, parts = tl.program_id(0) // blocks, tl.num_programs(0) // blocks
    cols = tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)
    inside = cols < width
    addend = tl.zeros((COLS,), tl.float32)
    if bias is not None:
        addend = load(bias, cols, inside)
    total = tl.zeros((COLS,), tl.float32)
    for row in range(part, rows, parts):
        offsets = tl.cast(row, tl.int64) * width + cols
        values = through_activation(
            load(grad, offsets, inside), load(x, offsets, inside) + addend, ACTIVATION
        )
        tl.store(x_grad + offsets, values, inside)
        total += values
    tl.store(bias_parts + part.to(tl.int64) * width + cols, total, inside)


@triton.jit
def norm_backward(
    grad, sum_grad, x, weight, bias, x_grad, weight_parts, bias_parts, rows, width, eps,
    CENTRED: tl.constexpr, ACTIVATION: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """`x` is what was normalised. Each program sums the parameters' gradients over its own rows."""
    cols = tl.arange(0, COLS)
    inside = cols < width
    factor = tl.full((COLS,), 1.0, tl.float32)
    if weight is not None:
        factor = load(weight, cols, inside)
    weight_total = tl.zeros((COLS,), tl.float32)
    bias_total = tl.zeros((COLS,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * width + cols
        normed = load(x, offsets, inside)
        if CENTRED:
            for _ in tl.static_range(2):  # the second pass takes out the first mean's rounding error
                normed = tl.where(inside, normed - tl.sum(normed) / width, 0.0)
        inverse_deviation = tl.rsqrt(tl.sum(normed * normed) / width + eps)
        normed *= inverse_deviation
        upstream = load(grad, offsets, inside)
        if ACTIVATION is not None:
            affine = normed * factor
            if bias is not None:
                affine += load(bias, cols, inside)
            upstream = through_activation(upstream, affine, ACTIVATION)
        weight_total += upstream * normed
        bias_total += upstream
        upstream *= factor
        values = upstream - normed * (tl.sum(upstream * normed) / width)
        if CENTRED:
            values -= tl.sum(upstream) / width
        values *= inverse_deviation
        if sum_grad is not None:
            values += load(sum_grad, offsets, inside)
        tl.store(x_grad + offsets, values, inside)
    parts = tl.program_id(0).to(tl.int64) * width + cols
    tl.store(weight_parts + parts, weight_total, inside)
    tl.store(bias_parts + parts, bias_total, inside)


@triton.jit
def softmax_backward(grad, result, x_grad, width, scale, LOG: tl.constexpr, COLS: tl.constexpr):
    cols = tl.arange(0, COLS)
    inside = cols < width
    offsets = tl.program_id(0).to(tl.int64) * width + cols
    upstream, values = load(grad, offsets, inside), load(result, offsets, inside)
    if LOG:
        values = upstream - tl.exp(values) * tl.sum(upstream)
    else:
        # A masked position passes nothing back, whatever comes from above.
        upstream = tl.where(values == 0.0, 0.0, upstream)
        values = scale * values * (upstream - tl.sum(upstream * values))
    tl.store(x_grad + offsets, values, inside)
