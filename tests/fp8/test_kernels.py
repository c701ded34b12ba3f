"""The Triton kernels, bit for bit where that can be known."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.backends.triton import launch
from fused_vendor.backends.triton.fp8_gemm import CONFIGS, quantizer
from fused_vendor.core.device import facts_of
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.op import Sample, operators
from fused_vendor.core.schemes import SCHEMES
from fused_vendor.tools.workloads import problem_of
from tests.fp8.support import check, configs_for, every_scheme, integer_fp8, quantize_input, random_fp8
from tests.support import GPU, HALF_DTYPES, RESTRIDES, all_values, on_triton

NARROW, WIDE = "pointer_64x64x128_s3", "wide_64x64x128_s3"


def kernel_quantize(x, scheme):
    weight = fv.quantize(x.new_ones(1, x.shape[-1]), scheme)
    problem = problem_of(operators()["fp8_linear"], Sample("", (x, weight)), facts_of(x.device))
    data, scale = launch.bind(quantizer(problem)(problem.m), problem.device)(x)
    return data[:, : x.shape[-1]], scale


def assert_quantises_as_torch(x, scheme):
    (data, scale), expected = kernel_quantize(x, scheme), quantize_input(x, scheme)
    assert torch.equal(scale, expected.scale)
    torch.testing.assert_close(data.float(), expected.data.float(), rtol=0, atol=0, equal_nan=True)


@on_triton((torch.bfloat16, torch.float16, torch.float32))
@pytest.mark.parametrize("scheme", ["row", "group"])
def test_the_quantiser_gives_the_bits_that_torch_does(target, scheme):
    for m, k in [(35, 1), (35, 200), (2, 4300 if scheme == "row" else 385)]:
        x = target.make(m, k) * target.make(m, k).square()
        x[0], x[1, -1] = 0, torch.nan
        x[2:3, 0], x[3:4, -1] = torch.inf, -torch.inf
        x[4:5] *= torch.finfo(target.dtype).smallest_normal
        assert_quantises_as_torch(x, scheme)
    assert_quantises_as_torch(target.make(200, 9).T, scheme)


@on_triton(HALF_DTYPES)
def test_the_quantiser_rounds_every_value_as_torch_does(target):
    values = all_values(target.dtype, target.device).view(16, 4096)
    x = torch.cat([values.masked_fill(values.abs() > 448, 0), target.full((16, 1), 448)], 1)
    assert_quantises_as_torch(x, "row")


@on_triton(HALF_DTYPES)
@pytest.mark.parametrize("config", [NARROW, WIDE])
def test_every_fp8_value_is_read_exactly(target, config):
    data = torch.arange(256, device=target.device).to(torch.uint8).view(FP8)[:, None]
    weight = fv.Quantized(data, torch.ones((), device=target.device))
    result = target.run(fv.linear, target.full((1, 1), 1.75), weight, config=config)
    torch.testing.assert_close(result, data.T.to(target.dtype) * 1.75, rtol=0, atol=0, equal_nan=True)


def exact_cases():
    """On a GPU, each configuration takes every scheme. The interpreter is slow, so there it takes one."""
    for mark in on_triton(HALF_DTYPES).args[1]:
        (target,) = mark.values
        for i, config in enumerate(name for name in CONFIGS if target.device == GPU or "tma" not in name):
            for scheme in SCHEMES if target.device == GPU else [SCHEMES[(i + 3) % 4]]:
                yield pytest.param(target, config, scheme, marks=mark.marks, id=f"{target}-{config}-{scheme}")


@pytest.mark.parametrize(("target", "config", "scheme"), list(exact_cases()))
def test_exact_integers(target, config, scheme):
    # Ragged in M, N and K, and over two blocks. On a GPU, each SM gets several tiles.
    m, n, k = (4500, 1160, 400) if target.device == GPU else (min(CONFIGS[config].block_m, 64) + 3, 136, 144)
    x = integer_fp8(target, "group" if scheme in ("block", "tensor") else "row", m, k)
    weight, up_weight = integer_fp8(target, scheme, n, k), integer_fp8(target, scheme, n, k)
    bias, residual = [integer_fp8(target, "tensor", *shape).dequantize() for shape in ((n,), (m, n))]
    product, up = [
        x.dequantize(torch.float64) @ each.dequantize(torch.float64).T for each in (weight, up_weight)
    ]
    x = x.dequantize() if CONFIGS[config].is_wide else x
    if config not in configs_for(target, fv.linear, x, weight):
        pytest.skip("this GPU lacks what the configuration needs")
    for _ in range(3 if target.device == GPU else 1):
        out = torch.full_like(residual, torch.nan)
        target.run(fv.linear, x, weight, bias, residual=residual, out=out, config=config)
        assert torch.equal(out, (product + bias + residual).to(target.dtype))
    gated = target.run(fv.gated_linear, x, weight, up_weight, None, bias, activation="relu", config=config)
    assert torch.equal(gated, (product.relu() * (up + bias)).to(target.dtype))


@on_triton()
@every_scheme
def test_a_16_bit_x_is_quantised_by_the_rule_or_not_at_all(target, scheme):
    x, weight = target.make(2, 9, 272), random_fp8(target, scheme, 144, 272, size=0.06)
    rounded = fv.quantize(x, "group" if scheme in ("group", "block") else "row")
    by_itself = fv.explain(fv.linear, x, weight, backend="triton", config=NARROW)
    assert (by_itself.meta["kernel"], by_itself.meta["launches"]) == ("quantize_rows+fp8_gemm", 2)
    assert torch.equal(by_itself.output, check(target, fv.linear, rounded, weight, config=NARROW))

    wide = fv.explain(fv.linear, x, weight, backend="triton", config=WIDE)
    assert wide.meta["launches"] == 1
    exact = x.double() @ weight.dequantize(torch.float64).T
    torch.testing.assert_close(wide.output.double(), exact, rtol=torch.finfo(target.dtype).eps, atol=1e-4)


@on_triton()
@every_scheme
def test_x_may_have_any_scheme(target, scheme):
    weight = random_fp8(target, "block", 24, 144, size=0.08)
    for shape in [(144,), (130, 144), (2, 3, 144), (2, 2, 3, 144)]:
        check(target, fv.linear, random_fp8(target, scheme, *shape), weight, config=NARROW)


@on_triton()
@pytest.mark.parametrize("restride", RESTRIDES.values(), ids=RESTRIDES)
def test_any_strides_and_dtype_of_scale(target, restride):
    def changed(each, dtype):
        data = restride(each.data.view(torch.uint8)).view(FP8)
        return fv.Quantized(data, restride(each.scale.to(dtype)), each.dtype)

    x, weight = random_fp8(target, "group", 2, 5, 144), random_fp8(target, "block", 136, 144, size=0.08)
    check(target, fv.linear, changed(x, target.dtype), changed(weight, torch.float32), config=NARROW)
    check(target, fv.linear, restride(target.make(9, 144)), changed(weight, target.dtype), config=NARROW)
