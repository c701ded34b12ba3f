"""Operands whose scales differ enough that a wrong one shows, and the judges of FP8 results."""

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor.core.device import facts_of
from fused_vendor.core.formats.fp8 import FORMAT, FP8
from fused_vendor.core.op import operators
from fused_vendor.core.schemes import SCHEMES, SPAN, along_k, scale_shape
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools import accuracy
from tests.support import Target, assert_same_strides, targets

FP8_OPS = {name: op for name, op in operators().items() if op.format is FORMAT}
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
REFERENCE = Target("torch", "cpu", torch.float16)
on_both_back_ends = pytest.mark.parametrize(
    "target",
    [pytest.param(REFERENCE, id=str(REFERENCE)), *targets(["triton", "torch"], (torch.bfloat16,))],
)


def op_of(function):
    return FP8_OPS[f"fp8_{function.__name__}"]


def quantize_input(x, scheme):
    """As the ops round x. Unlike `fv.quantize`, this does not saturate an infinity."""
    return fv.Quantized(*FORMAT.quantize(x, scheme), x.dtype)


def random_fp8(target, scheme, *shape, size=1.0):
    """Values of about that size, under scales that differ by up to eight times."""
    data = (torch.randn(shape, device=target.device) * 64).clamp(-448, 448).to(FP8)
    scale = 8 ** torch.rand(scale_shape(shape, scheme), device=target.device) * (size / 256)
    return fv.Quantized(data, scale, target.dtype)


def integer_fp8(target, scheme, *shape):
    """Mostly zeros under scales of 1 or 2, so that every sum is exact in bfloat16."""
    signs = torch.randint(-1, 2, shape, device=target.device) * (
        torch.rand(shape, device=target.device) < 0.3
    )
    scale = torch.randint(1, 3, scale_shape(shape, scheme), device=target.device)
    return fv.Quantized(signs.float().to(FP8), scale.float(), target.dtype)


def configs_for(target, function, *args, **kwargs):
    op = op_of(function)
    tensors, options = bind(op, *args, **kwargs)
    return op.implementation(target.backend).configs(
        op.describe(facts_of(tensors[0].device), tensors, options)
    )


def tensor_core_product(x, x_scale, weight, weight_scale):
    """An FP8 op's product with the sums of `torch._scaled_mm`, for any shape and scheme.

    Tensor cores keep fewer bits than float32, even within a step of K.
    """
    if x_scale is None:
        rounded = fv.quantize(x, along_k(weight_scale))
        x, x_scale = rounded.data, rounded.scale
    k, one = x.shape[-1], torch.ones((), device=x.device)

    def scale_at(data, scale, start):
        return FORMAT.dequantize(torch.float32, one.expand(data.shape).to(FP8), scale)[..., start]

    def padded(data):
        rows = data.reshape(-1, data.shape[-1]).view(torch.uint8)
        return F.pad(rows, (0, -rows.shape[1] % 16, 0, -rows.shape[0] % 16)).contiguous().view(FP8)

    total = one.new_zeros(*x.shape[:-1], weight.shape[0])
    for start in range(0, k if total.numel() else 0, SPAN):
        left, right = [padded(each[..., start : start + SPAN]) for each in (x, weight)]
        sums = torch._scaled_mm(left, right.T, one, one, out_dtype=torch.float32)
        sums = sums[: total.numel() // weight.shape[0], : weight.shape[0]].reshape(total.shape)
        total += sums * scale_at(x, x_scale, start)[..., None] * scale_at(weight, weight_scale, start)
    return total


def check(target, function, *args, op=None, **kwargs):
    """Holds a call to the accuracy guarantee for FP8, and makes sure that its inputs are unchanged."""
    op = op or op_of(function)
    tensors, options = bind(op, *args, **kwargs)
    (yardstick,) = accuracy.yardsticks(op.reference, (*tensors, *options))
    inputs = [t for t in tensors if t is not None and t is not kwargs.get("out")]
    before = [t.float().clone() for t in inputs]
    output = target.run(function, *args, **kwargs)
    assert (violation := yardstick.violation(output)) is None, violation
    if "out" not in kwargs:
        assert_same_strides(output, op.reference(*tensors, *options))
    torch.testing.assert_close([t.float() for t in inputs], before, rtol=0, atol=0, equal_nan=True)
    return output


def relative_error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())
