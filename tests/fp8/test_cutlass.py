"""CUTLASS's FP8 kernel: what it takes, and on a GPU what it gives."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.backends.cutlass.fp8_gemm import CutlassFp8Gemm
from fused_vendor.core.op import Sample, operators
from fused_vendor.tools.coverage import HARDWARE
from fused_vendor.tools.workloads import problem_of
from tests.fp8.support import REFERENCE, check, integer_fp8, random_fp8, relative_error, tensor_core_product
from tests.support import GPU, H100, Target

CUTLASS = Target("cutlass", GPU, torch.bfloat16)


def reason(x, weight, device=H100):
    decline = CutlassFp8Gemm().decline(problem_of(operators()["fp8_linear"], Sample("", (x, weight)), device))
    return decline and decline.reason


def test_it_declines_what_its_kernel_would_misread():
    def fp8(scheme, *shape):
        return random_fp8(REFERENCE, scheme, *shape)

    x, weight = fp8("row", 2, 3, 256), fp8("row", 264, 256)
    for taken in (x, fp8("tensor", 6, 256), fp8("row", 1, 256), fp8("row", 256)):
        assert reason(taken, weight) is None and reason(taken, fp8("tensor", 264, 256)) is None
    unsupported = [
        reason(x.dequantize(), weight),
        reason(fp8("group", 6, 256), weight),
        reason(x, fp8("block", 264, 256)),
        reason(fp8("row", 6, 128), fp8("block", 264, 128)),
        reason(x, weight, HARDWARE["sm_80"]),
    ]
    assert set(unsupported) == {"unsupported_operand"}
    assert reason(x, fv.Quantized(weight.data, weight.scale.half())) == "unsupported_dtype"
    assert reason(x, fv.Quantized(weight.data, weight.scale.repeat(1, 2)[:, :1])) == "unsupported_strides"
    assert reason(x, fv.Quantized(weight.data.T.contiguous().T, weight.scale)) == "unaligned"
    assert reason(fp8("row", 6, 264), fp8("row", 8, 264)) == "unaligned"


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("config", CutlassFp8Gemm.table)
def test_exact_integers(config, record_property):
    record_property("runs", ("fp8_linear", "cutlass"))
    for x_scheme, scheme, m in [("row", "row", 4500), ("tensor", "row", 70), ("row", "tensor", 1)]:
        x, weight = integer_fp8(CUTLASS, x_scheme, m, 400), integer_fp8(CUTLASS, scheme, 1160, 400)
        bias, residual = [integer_fp8(CUTLASS, "tensor", *each).dequantize() for each in ((1160,), (m, 1160))]
        expected = x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T + bias + residual
        result = CUTLASS.run(fv.linear, x, weight, bias, residual=residual, config=config)
        assert torch.equal(result, expected.to(CUTLASS.dtype))


@pytest.mark.gpu
def test_the_whole_epilogue_on_batches():
    x, weight = random_fp8(CUTLASS, "row", 3, 70, 528), random_fp8(CUTLASS, "row", 264, 528, size=0.05)
    operands = {"output_scale": CUTLASS.make(3, 1, 264), "residual": CUTLASS.make(3, 70, 264)}
    check(CUTLASS, fv.linear, x, weight, CUTLASS.make(264), activation="gelu", **operands)


@pytest.mark.gpu
def test_a_long_sum_of_one_sign():
    x, weight = [fv.quantize(CUTLASS.make(128, 16384).abs(), "row") for _ in range(2)]
    exact = x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T
    torchs = tensor_core_product(x.data, x.scale, weight.data, weight.scale).to(CUTLASS.dtype)
    assert relative_error(CUTLASS.run(fv.linear, x, weight), exact) <= 1.05 * relative_error(torchs, exact)
