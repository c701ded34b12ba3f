"""FP8 sums stay accurate whatever the signs and K, and an infinity or NaN in x is never hidden."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.ops.fp8_result import INTO_FP8, QUANTIZE_ROWS
from fused_vendor.ops.qkv import QKV_LINEAR, Arguments
from fused_vendor.runtime.dispatch import bind
from tests.fp8.support import REFERENCE, configs_for, op_of, random_fp8, relative_error
from tests.support import GPU, Target, targets

LIMIT = 0.0075
NATIVE = Target("native", GPU, torch.bfloat16)
VALUES = ("one_sign", "opposite_signs", "shared_direction", "outliers", "constant")
each_kind_of_values = pytest.mark.parametrize("values", VALUES)
row_and_block = pytest.mark.parametrize("scheme", ["row", "block"])
each_bad_value = pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])


def on(*backends, dtype=torch.bfloat16):
    reference = pytest.param(REFERENCE, id=str(REFERENCE))
    return pytest.mark.parametrize("target", [reference, *targets(backends, (dtype,))])


def hostile(target, values, scheme, m, n, k):
    """x and a weight whose products have one sign, so that what the tensor cores cut off adds up."""
    x, weight = [torch.randn(rows, k, device=target.device) for rows in (m, n)]
    if values == "shared_direction":
        direction = torch.randn(k, device=target.device)
        x, weight = direction + x / 10, direction + weight / 10
    else:
        x, weight = x.abs(), weight.abs() * (-1 if values == "opposite_signs" else 1)
    if values == "outliers":
        x[:, ::256] *= 30
        weight[:, ::256] *= 30
    x_scheme = "group" if scheme == "block" else "row"
    pair = [fv.quantize(x.to(target.dtype), x_scheme), fv.quantize((weight / k).to(target.dtype), scheme)]
    if values == "constant":  # the longest fraction loses the most
        return [fv.Quantized(torch.full_like(each.data, 1.875), each.scale, each.dtype) for each in pair]
    return pair


def exact_product(x, weight):
    return x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T


@on("native", "triton", "cutlass", "cublaslt", "torch")
@each_kind_of_values
@pytest.mark.parametrize("scheme", ["row", "tensor", "block"])
def test_a_product_is_near_the_exact_sum_of_its_operands(target, values, scheme):
    if scheme not in {"cutlass": ("row", "tensor"), "cublaslt": ("row",)}.get(target.backend, [scheme]):
        x, weight = hostile(target, values, scheme, 16, 256, 256)
        target.check_or_decline({target.backend: "unsupported_operand"}, fv.linear, x, weight)
        return
    shapes = (
        [(16, 256, 4096), (304, 272, 528), (1024, 512, 28672)] if target.device == GPU else [(3, 16, 528)]
    )
    for shape in shapes:
        x, weight = hostile(target, values, scheme, *shape)
        assert relative_error(target.run(fv.linear, x, weight), exact_product(x, weight)) <= LIMIT, shape


@pytest.mark.gpu
@each_kind_of_values
@row_and_block
def test_so_is_every_native_configuration(values, scheme):
    x, weight = hostile(NATIVE, values, scheme, 300, 272, 16384)
    exact = exact_product(x, weight)
    for config in configs_for(NATIVE, fv.linear, x, weight):
        assert relative_error(NATIVE.run(fv.linear, x, weight, config=config), exact) <= LIMIT, config


@pytest.mark.gpu
@each_kind_of_values
@pytest.mark.parametrize("m", [16, 200, 1500, 9000])
def test_so_are_q_k_and_v(values, m):
    x, weight = hostile(NATIVE, values, "row", m, 768, 8192)
    scales = dict(zip(("q_scale", "k_scale", "v_scale"), weight.scale.chunk(3), strict=True))
    given = Arguments(x.data, *weight.data.chunk(3), x_scale=x.scale, **scales)
    results = QKV_LINEAR.call(*QKV_LINEAR.tensors(given), 0, 0.0, False, x.dtype, backend="native")
    assert relative_error(torch.cat(results, -1), exact_product(x, weight)) <= LIMIT


@pytest.mark.parametrize("target", targets(["native", "triton"], (torch.bfloat16,), interpreted=False))
@row_and_block
@pytest.mark.parametrize("tokens", [4, 300])
def test_so_are_experts(target, scheme, tokens):
    """With one sign and rows of many sizes, the roundings to FP8 cancel, and only the sums' loss is left."""

    def weight(*shape):
        return fv.quantize(target.make(*shape).abs() * target.make(*shape[:-1], 1).abs() / shape[-1], scheme)

    x, weights = target.make(tokens, 4096).abs(), (weight(2, 8192, 4096), weight(2, 4096, 4096))
    ids, shares = torch.arange(tokens, device=GPU)[:, None] % 2, target.full((tokens, 1), 1)
    gate_up, down = [each.dequantize(torch.float64) for each in weights]
    gate, up = (x.double() @ gate_up.mT).chunk(2, -1)
    exact = ((gate * up) @ down.mT)[ids[:, 0], torch.arange(tokens)]
    assert relative_error(target.run(fv.moe, x, *weights, ids, shares, activation="relu"), exact) <= LIMIT


def spoiled(target, m, bad):
    x = target.make(m, 272)
    x[m // 2, 200] = bad
    return x


def assert_only_that_row_is_lost(result):
    is_spoiled = torch.arange(len(result), device=result.device) == len(result) // 2
    assert torch.equal(result.isfinite(), ~is_spoiled[:, None].expand_as(result))


@on("native", "triton", "torch", dtype=torch.float16)
@each_bad_value
@row_and_block
@pytest.mark.parametrize("m", [3, 70])
def test_a_row_with_an_infinity_or_nan_gives_no_finite_result(target, bad, scheme, m):
    x, (weight, second) = (
        spoiled(target, m, bad),
        [random_fp8(target, scheme, n, k, size=0.06) for n, k in ((128, 272), (16, 128))],
    )
    assert_only_that_row_is_lost(target.run(fv.linear, x, weight))
    assert_only_that_row_is_lost(target.run(fv.gated_linear, x, weight, weight))
    assert_only_that_row_is_lost(target.run(fv.mlp, x, weight, second))


@on("native", "triton", "torch", dtype=torch.float16)
@each_bad_value
@row_and_block
def test_nor_does_it_through_experts(target, bad, scheme):
    weights = [random_fp8(target, scheme, 2, n, k, size=0.06) for n, k in ((64, 272), (272, 32))]
    ids, shares = torch.arange(40, device=target.device)[:, None] % 2, target.full((40, 1), 1)
    assert_only_that_row_is_lost(target.run(fv.moe, spoiled(target, 40, bad), *weights, ids, shares))


@on("native", dtype=torch.float16)
@each_bad_value
@pytest.mark.parametrize("norm", [None, "rms_norm", "layer_norm"])
@pytest.mark.parametrize("scheme", ["row", "group"])
def test_nor_through_a_norm_that_writes_fp8(target, bad, norm, scheme):
    rows = QUANTIZE_ROWS.call(
        spoiled(target, 70, bad), None, None, scheme, norm, 1e-5, backend=target.backend
    )
    weight = random_fp8(target, "block", 16, 272, size=0.06)
    assert_only_that_row_is_lost(target.run(fv.linear, fv.Quantized(*rows, target.dtype), weight))


@on("native", dtype=torch.float16)
def test_nor_does_a_product_that_overflows_as_it_writes_fp8(target):
    x, ones = target.make(70, 272), fv.quantize(target.full((128, 272), 1), "block")
    x[35] = 1000
    tensors, options = bind(op_of(fv.linear), x, ones)

    rows = INTO_FP8["fp8_linear"].call(*tensors, *options, backend=target.backend)
    weight = random_fp8(target, "block", 16, 128, size=0.06)
    assert_only_that_row_is_lost(target.run(fv.linear, fv.Quantized(*rows, target.dtype), weight))
