"""The activations, in fp32. Unless PRECISE, they are only as accurate as a 16-bit result needs."""

import triton
import triton.language as tl


@triton.jit
def relu(x):
    return tl.where(x < 0.0, 0.0, x)  # NaN stays NaN


@triton.jit
def sigmoid_gate(x, logit, PRECISE: tl.constexpr, PTX: tl.constexpr):
    """x * sigmoid(logit). tanh.approx would save an instruction, but is too rough for a very negative x."""
    if PTX and not PRECISE:
        result = x * tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f", [-1.44269504089 * logit], dtype=tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        result = x / (1.0 + tl.exp(-logit))
    return result


@triton.jit
def fast_gelu(x):
    """The coefficients come from scripts/fit_gelu.py. The clamp keeps infinity from meeting zero."""
    a = tl.minimum(tl.abs(x), 16.0)
    q = a * -0.000376556622 + 0.00634520687
    q = a * q - 0.049891863
    q = a * q - 0.461995929
    q = a * q - 1.15011334
    q = a * q - 1.00005591
    return relu(x) - a * tl.exp2(q)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr):
    """PTX allows NVIDIA's own instructions."""
    if ACTIVATION == "gelu":
        if PRECISE:
            x = 0.5 * x * (1.0 + tl.erf(0.70710678119 * x))
        else:
            x = fast_gelu(x)
    elif ACTIVATION == "gelu_tanh":
        x = sigmoid_gate(x, x * (x * x * 0.0713548162726 + 1.59576912161), PRECISE, PTX)
    elif ACTIVATION == "quick_gelu":
        x = sigmoid_gate(x, 1.702 * x, PRECISE, PTX)
    elif ACTIVATION == "silu":
        x = sigmoid_gate(x, x, PRECISE, PTX)
    elif ACTIVATION == "relu":
        x = relu(x)
    else:
        tl.static_assert(ACTIVATION is None, "this activation has no branch in activate")
    return x
