"""cuBLASLt on FP8 operands: what it takes, and on a GPU what it gives."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.backends.cublaslt.fp8_gemm import CublasLtFp8Gemm
from fused_vendor.core.op import Sample, operators
from fused_vendor.tools.workloads import problem_of
from tests.fp8.support import REFERENCE, check, integer_fp8, random_fp8
from tests.support import H100, HALF_DTYPES, targets

on_cublaslt = pytest.mark.parametrize("target", targets(["cublaslt"], HALF_DTYPES))


@pytest.mark.parametrize(
    ("x_scheme", "scheme", "n", "reason"),
    [
        ("row", "row", 272, None),
        (None, "row", 272, "unsupported_operand"),
        ("group", "block", 272, "unsupported_operand"),
        ("row", "tensor", 272, "unsupported_operand"),
        ("tensor", "row", 272, "unsupported_strides"),
        ("row", "row", 264, "unaligned"),
    ],
)
def test_it_declines_what_the_library_would_misread(x_scheme, scheme, n, reason):
    x = random_fp8(REFERENCE, x_scheme, 6, 256) if x_scheme else REFERENCE.make(6, 256)
    sample = Sample("", (x, random_fp8(REFERENCE, scheme, n, 256)))
    decline = CublasLtFp8Gemm().decline(problem_of(operators()["fp8_linear"], sample, H100))
    assert (decline and decline.reason) == reason


@pytest.mark.parametrize(("activation", "reason"), [(None, None), ("silu", "unsupported_shape")])
def test_it_declines_a_product_too_large_to_keep_in_fp32(activation, reason):
    x = random_fp8(REFERENCE, "row", 4096, 16)
    sample = Sample("", (x, x), {"activation": activation})
    decline = CublasLtFp8Gemm().decline(problem_of(operators()["fp8_linear"], sample, H100))
    assert (decline and decline.reason) == reason


@on_cublaslt
def test_a_second_launch_adds_no_rounding(target):
    x, weight = integer_fp8(target, "row", 128, 128), integer_fp8(target, "row", 128, 128)
    check(target, fv.linear, x, weight, target.make(128), activation="silu", residual=target.make(128, 128))


@on_cublaslt
@pytest.mark.parametrize("m", [3, 70, 4500])
def test_exact_integers(target, m, record_property):
    record_property("runs", ("fp8_linear", "cublaslt"))
    x, weight = integer_fp8(target, "row", m, 400), integer_fp8(target, "row", 1168, 400)
    bias, residual = [integer_fp8(target, "tensor", *each).dequantize() for each in ((1168,), (m, 1168))]
    expected = x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T + bias + residual
    assert torch.equal(target.run(fv.linear, x, weight, bias, residual=residual), expected.to(target.dtype))


@pytest.mark.parametrize("target", targets(["cublaslt"], [torch.bfloat16]))
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_the_whole_epilogue_on_batches(target, activation):
    x, weight = random_fp8(target, "row", 3, 70, 528), random_fp8(target, "row", 272, 528, size=0.05)
    operands = {"output_scale": target.make(3, 1, 272), "residual": target.make(3, 70, 272)}
    check(target, fv.linear, x, weight, target.make(272), activation=activation, **operands)
