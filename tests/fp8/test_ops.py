"""What the three GEMMs mean on FP8 weights, on hard values too, and what they refuse."""

import re

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.op import OPS
from fused_vendor.tools.workloads import GemmWorkload, tensor_maker
from tests.fp8.support import (
    FP8_OPS,
    REFERENCE,
    check,
    every_scheme,
    on_both_back_ends,
    random_fp8,
    relative_error,
)
from tests.support import GPU, H100, sample_names, sample_of, targets

QUANTISING = {"triton": "pointer_64x64x128_s3"}


def parity_cases():
    for op in FP8_OPS.values():
        for target in targets(["triton"], (torch.bfloat16,)):
            marks = [*target.marks, *[pytest.mark.sanitize] * bool(target.marks)]
            for name in sample_names(op):
                yield pytest.param(op, name, *target.values, id=f"{op.name}-{name}-{target.id}", marks=marks)


@pytest.mark.parametrize(("op", "name", "target"), list(parity_cases()))
def test_sample(op, name, target, record_property):
    if target.device == GPU:
        record_property("runs", (op.name, target.backend))
    sample = sample_of(op, name, target.make)
    is_interpreted_gemm = target.device != GPU and op.function is not fv.moe
    config = "pointer_128x128x128_s3" if is_interpreted_gemm else None  # the interpreter's fastest
    check(target, op.function, *sample.args, **sample.kwargs, op=op, config=config)


@pytest.mark.parametrize("backend", ["native", "cutlass", "cublaslt"])
def test_a_16_bit_kernel_declines_fp8_weights(backend):
    problem = GemmWorkload(64, 64, 64, scheme="row").problem(torch.bfloat16, H100)
    assert OPS["linear"].implementation(backend).decline(problem).reason == "unsupported_operand"


def test_a_back_end_declines_a_16_bit_operand_that_it_does_not_apply():
    problem = GemmWorkload(64, 64, 64, gated=True).problem(torch.bfloat16, H100)
    for backend in ("cutlass", "cublaslt"):
        decline = OPS["linear"].implementation(backend).decline(problem)
        assert (decline.reason, decline.message) == (
            "unsupported_operand",
            "its kernels do not apply up_weight or up_bias",
        )


@every_scheme
def test_the_reference_is_the_formula_on_dequantised_values(scheme):
    make = tensor_maker(torch.float32, "cpu")
    x, bias, gate, residual = make(2, 5, 300), make(130), make(2, 1, 130), make(5, 130)
    w1, up, w2 = [random_fp8(REFERENCE, scheme, n, k, size=0.06) for n, k in [(130, 300)] * 2 + [(130, 130)]]

    def product(x, weight):
        rounded = fv.quantize(x, "group" if scheme in ("group", "block") else "row")
        return rounded.dequantize() @ weight.dequantize(torch.float32).T

    hidden = fv.linear(x, w1, bias, activation="gelu")
    for result, expected in [
        (hidden, F.gelu(product(x, w1) + bias)),
        (fv.linear(x, w1, output_scale=gate, residual=residual), product(x, w1) * gate + residual),
        (fv.linear(x, w1, residual), product(x, w1) + residual),
        (fv.linear(x, w1, bias[:1]), product(x, w1) + bias[0]),
        (fv.gated_linear(x, w1, up, None, bias), F.silu(product(x, w1)) * (product(x, up) + bias)),
        (fv.mlp(x, w1, w2, bias, activation="gelu", residual=residual), product(hidden, w2) + residual),
    ]:
        torch.testing.assert_close(result, expected)


def test_the_reference_agrees_with_torchs_own_fp8_product():
    x, weight = random_fp8(REFERENCE, "tensor", 32, 64), random_fp8(REFERENCE, "tensor", 48, 64)
    expected = torch._scaled_mm(x.data, weight.data.T, x.scale, weight.scale, out_dtype=torch.float16)
    torch.testing.assert_close(fv.linear(x, weight), expected)


@on_both_back_ends
def test_the_result_has_the_dtype_that_x_counts_as(target):
    x, weight = random_fp8(target, "row", 3, 16), random_fp8(target, "row", 16, 16)
    number = torch.tensor(0.1, device=target.device)
    assert check(target, fv.linear, x, weight, residual=number).dtype == target.dtype
    assert check(target, fv.linear, x, weight, residual=number.expand(3, 16)).dtype == torch.float32
    residual = target.make(3, 16)
    assert check(target, fv.linear, x, weight, residual=residual, out=residual) is residual
    with torch.autocast(target.device, torch.float16):
        for each in (fv.Quantized(x.data, x.scale), x.dequantize(torch.float32)):
            assert target.run(fv.linear, each, weight, number.expand(16)).dtype == torch.float16


@on_both_back_ends
@pytest.mark.parametrize("scheme", ["row", "block"])
def test_outliers_zeros_and_nan_stay_in_their_rows(target, scheme):
    x, weight = target.make(6, 272), target.make(48, 272, scale=0.06)
    weight[7], bias, config = 0, target.make(48), QUANTISING.get(target.backend)
    weight = fv.quantize(weight, scheme)
    usual = target.run(fv.linear, x, weight, bias, config=config)
    x[0, 5], x[1], x[2, 270] = 1e4, 0, torch.nan
    result = target.run(fv.linear, x, weight, bias, config=config)
    exact = x[0].double() @ weight.dequantize(torch.float64).T + bias
    assert relative_error(result[0], exact) < 2 * torch.finfo(target.dtype).eps  # the outlier is 448 exactly
    assert torch.equal(result[1], bias) and result[2].isnan().all() and torch.equal(result[3:], usual[3:])
    assert (result[[0, 3], 7] == bias[7]).all()
    # The small values beside an outlier keep their own precision.
    weight.data.view(torch.uint8)[:, 5] = 0
    exact = x[0].double() @ weight.dequantize(torch.float64).T
    assert relative_error(target.run(fv.linear, x, weight, config=config)[0], exact) < 0.05

    weight.data.view(torch.uint8)[9, 200] = 0x7F
    is_nan = target.run(fv.linear, x[3:], weight, config=config).isnan()
    assert is_nan[:, 9].all() and is_nan.sum() == 3


@on_both_back_ends
@pytest.mark.parametrize("scheme", ["row", "block"])
def test_a_long_sum_of_one_sign_loses_no_more_than_its_last_rounding(target, scheme):
    k = 2048 if (target.backend, target.device) == ("triton", "cpu") else 16384  # the interpreter is slow
    x = fv.quantize(target.make(16, k).abs(), "row")
    weight = fv.quantize(target.make(32, k, scale=0.01).abs(), scheme)
    exact = x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T
    result = target.run(fv.linear, x, weight, config=QUANTISING.get(target.backend))
    assert relative_error(result, exact) < torch.finfo(target.dtype).eps / 2


@on_both_back_ends
@pytest.mark.parametrize(("m", "n", "k"), [(1, 105, 107), (7, 131, 1), (3, 1, 130)])
def test_odd_sizes_leave_the_margins_of_out_alone(target, m, n, k):
    x, weight = target.make(m, k), random_fp8(target, "block", n, k, size=k**-0.5)
    for config in {QUANTISING.get(target.backend), None}:
        buffer = target.full((m + 2, n + 2), 7.0)
        out = buffer[1:-1, 1:-1].fill_(torch.nan)
        target.run(fv.linear, x, weight, out=out, config=config)
        assert relative_error(out, x.double() @ weight.dequantize(torch.float64).T) < 0.06
        out.fill_(7.0)
        assert (buffer == 7).all()


@on_both_back_ends
def test_the_residual_comes_after_the_activation_and_is_added_once(target):
    weight, residual = random_fp8(target, "row", 16, 32), target.full((3, 16), -1.0)
    epilogue = {"activation": "gelu_tanh", "residual": residual, "out": residual}
    target.run(fv.linear, target.full((3, 32), 0.0), weight, target.full((16,), 1.0), **epilogue)
    torch.testing.assert_close(residual, torch.full_like(residual, -0.1588), rtol=0, atol=2e-3)


@on_both_back_ends
def test_empty_operands(target):
    for m, n in [(0, 16), (16, 0)]:
        weight = random_fp8(target, "block", n, 144)
        for x in (target.make(m, 144), random_fp8(target, "row", m, 144)):
            result = target.run(fv.linear, x, weight)
            assert (result.shape, result.dtype) == ((m, n), target.dtype)
    bias = target.make(5)
    result = fv.linear(target.make(3, 0), random_fp8(target, "block", 5, 0), bias, activation="relu")
    assert torch.equal(result, bias.relu().expand(3, 5))


def test_mistakes_name_the_argument():
    x, plain, vector = REFERENCE.make(4, 8), REFERENCE.make(8, 8), REFERENCE.make(8)
    row, block = random_fp8(REFERENCE, "row", 8, 8), random_fp8(REFERENCE, "block", 8, 8)
    fp8_x, elsewhere = fv.quantize(x, "row"), fv.quantize(plain.to("meta"), "row")
    operator, absent = torch.ops.fused_vendor.fp8_linear, (None,) * 3
    for call, error, message in [
        (lambda: fv.linear(fp8_x, plain), TypeError, "x must be a tensor, got Quantized. A GEMM's weights"),
        (lambda: fv.linear(x, row.data), TypeError, "weight must have dtype float16"),
        (lambda: fv.linear(fp8_x.data, row), TypeError, "x must have dtype"),
        (lambda: fv.linear(x[:, :7], row), ValueError, "weight must have shape [N, 7], got [8, 8]"),
        (lambda: fv.linear(x, fv.quantize(plain[None], "row")), ValueError, "weight must have shape [N, 8]"),
        (lambda: fv.linear(x, elsewhere), ValueError, "weight must be on cpu"),
        (lambda: fv.linear(fp8_x, row, vector.to(FP8)), TypeError, "bias must have dtype float16"),
        (lambda: fv.linear(fp8_x, row, x.float()), TypeError, "bias must have dtype float16"),
        (lambda: fv.linear(x, row, vector[:7]), ValueError, "bias must have shape [8]"),
        (
            lambda: fv.linear(fp8_x, row, residual=fp8_x.data),
            TypeError,
            "residual must have dtype float16 or",
        ),
        (lambda: fv.linear(x, row, output_scale=plain), ValueError, "output_scale must broadcast"),
        (lambda: fv.linear(fp8_x, row, out=x.float()), TypeError, "out must have dtype float16"),
        (
            lambda: fv.linear(x.float(), row, out=row.scale.view(1, 8)),
            ValueError,
            "out must not overlap weight_s",
        ),
        (lambda: fv.linear(x, row, activation="swish"), ValueError, "activation must be one of"),
        (
            lambda: fv.gated_linear(x, row, plain),
            TypeError,
            "up_weight must be a Quantized, as gate_weight is",
        ),
        (lambda: fv.gated_linear(x, plain, row), TypeError, "up_weight must be a tensor, got Quantized"),
        (lambda: fv.gated_linear(x, row, block), ValueError, "up_weight must have gate_weight's scheme"),
        (lambda: fv.mlp(x, row, plain), TypeError, "w2 must be a Quantized"),
        (lambda: fv.mlp(x, row, fv.quantize(x[:, :7], "row")), ValueError, "w2 must have shape [N, 8]"),
        (
            lambda: operator(x, row.data, *absent, None, row.scale.T, None, None, "auto", None),
            ValueError,
            "weight_scale must have shape [] or [1, 1] (tensor), [8, 1] (row)",
        ),
        (
            lambda: operator(
                fp8_x.data, row.data, *absent, row.scale, row.scale, None, x.dtype, "auto", None
            ),
            ValueError,
            "x_scale must broadcast to shape [4, 1]",
        ),
    ]:
        with pytest.raises(error, match=f"^{re.escape(message)}"):
            call()
