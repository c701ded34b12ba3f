"""The native FP8 kernels, bit for bit."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.backends.native.gemm_configs import CONFIGS, Streaming
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.ops.fp8_result import QUANTIZE_ROWS
from tests.fp8.support import configs_for, integer_fp8, quantize_input, random_fp8
from tests.support import GPU, HALF_DTYPES, RESTRIDES, Target, all_values, targets

pytestmark = pytest.mark.gpu
NATIVE = Target("native", GPU, torch.bfloat16)
in_both_dtypes = pytest.mark.parametrize("target", targets(["native"], HALF_DTYPES))
# Those of the weight and of a quantised x. The first two multiply by their scales once, at the end.
SCHEME_PAIRS = [("row", "row"), ("tensor", "tensor"), ("block", "group"), ("block", "row"), ("row", "group")]


def assert_quantises_as_torch(x, scheme):
    (data, scale), expected = (
        QUANTIZE_ROWS.call(x, None, None, scheme, None, 0.0, backend="native"),
        quantize_input(x, scheme),
    )
    assert torch.equal(scale, expected.scale)
    torch.testing.assert_close(data.float(), expected.data.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.sanitize
@in_both_dtypes
@pytest.mark.parametrize("scheme", ["row", "group"])
def test_the_quantiser_gives_the_bits_that_torch_does(target, scheme):
    for m, k in [(35, 8), (35, 200), (700, 768), (5, 4304), (300, 14336), (5, 70000)]:
        x = target.make(m, k) * target.make(m, k).square()
        x[0], x[1, -1], x[2, 0], x[3, -1] = 0, torch.nan, torch.inf, -torch.inf
        x[4] *= torch.finfo(target.dtype).smallest_normal
        assert_quantises_as_torch(x, scheme)
    values = all_values(target.dtype, GPU).view(16, 4096)
    x = torch.cat([values.masked_fill(values.abs() > 448, 0), target.full((16, 8), 448)], 1)
    assert_quantises_as_torch(x, scheme)


@in_both_dtypes
@pytest.mark.parametrize("rows", [1, 100])
def test_every_fp8_value_is_read_exactly(target, rows):
    data = torch.zeros(256, 16, device=GPU, dtype=torch.uint8)
    data[:, 3] = torch.arange(256)
    weight = fv.Quantized(data.view(FP8), torch.ones((), device=GPU))
    result = target.run(fv.linear, target.full((rows, 16), 1.75), weight)
    expected = weight.data[:, 3].to(target.dtype).expand(rows, -1) * 1.75
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def assert_exact(target, scheme, x, n, repeats=1):
    """In each configuration, with every epilogue."""
    m, k = x.shape
    weight, up_weight = integer_fp8(target, scheme, n, k), integer_fp8(target, scheme, n, k)
    bias, residual = [integer_fp8(target, "tensor", *shape).dequantize() for shape in ((n,), (m, n))]
    wide = x.dequantize(torch.float64) if isinstance(x, fv.Quantized) else x.double()
    product, up = [wide @ each.dequantize(torch.float64).T for each in (weight, up_weight)]
    calls = [
        (
            fv.linear,
            (x, weight, bias),
            {"output_scale": bias, "residual": residual},
            (product + bias) * bias + residual,
        ),
        (fv.linear, (x, weight), {"residual": residual.float()}, product + residual),
        (
            fv.gated_linear,
            (x, weight, up_weight, None, bias),
            {"activation": "relu"},
            product.relu() * (up + bias),
        ),
    ]
    for function, args, options, expected in calls:
        for config in configs_for(target, function, *args, **options):
            if not isinstance(CONFIGS[config], Streaming) or m <= 128:
                for _ in range(repeats):
                    result = target.run(function, *args, **options, config=config)
                    assert torch.equal(result, expected.to(result.dtype)), config


@pytest.mark.parametrize(("scheme", "x_scheme"), SCHEME_PAIRS)
@pytest.mark.parametrize("m", [pytest.param(45, marks=pytest.mark.sanitize), 4500])
def test_exact_integers_with_a_quantised_x(scheme, x_scheme, m, record_property):
    record_property("runs", ("fp8_linear" if m < 128 else "fp8_gated_linear", "native"))  # each checks both
    assert_exact(NATIVE, scheme, integer_fp8(NATIVE, x_scheme, m, 1168), 280 if m < 128 else 1160, repeats=2)


@in_both_dtypes
@pytest.mark.parametrize("scheme", ["row", "block"])
@pytest.mark.parametrize(("m", "n"), [(1, 136), (23, 4301), (300, 264)])
def test_exact_integers_with_a_16_bit_x(target, scheme, m, n):
    """A largest magnitude of 7 makes the scale a power of two."""
    x = integer_fp8(target, "tensor", m, 1168).dequantize()
    x[:, ::128] = 7
    assert_exact(target, scheme, x, n)


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", ["row", "block"])
@pytest.mark.parametrize("steps", [1, 3, 37])
def test_teams_that_have_no_step_or_unequal_numbers_of_them(scheme, steps):
    x = integer_fp8(NATIVE, "tensor", 5, 128 * steps).dequantize()
    x[:, ::128] = 7
    assert_exact(NATIVE, scheme, x, 136)


@pytest.mark.parametrize("scheme", ["row", "block"])
def test_a_16_bit_x_is_quantised_by_the_rule_or_not_at_all(scheme):
    x, weight = NATIVE.make(2, 90, 272), random_fp8(NATIVE, scheme, 144, 272, size=0.06)
    many = fv.explain(fv.linear, x, weight, backend="native")
    assert (many.meta["kernel"], many.meta["launches"]) == ("quantize_x+tiled_gemm", 2)
    rounded = fv.quantize(x, "group" if scheme == "block" else "row")
    assert torch.equal(many.output, NATIVE.run(fv.linear, rounded, weight, config=many.meta["config"]))

    few = fv.explain(fv.linear, x[0, :32], weight, backend="native")
    assert few.meta["launches"] == 1
    exact = x[0, :32].double() @ weight.dequantize(torch.float64).T
    torch.testing.assert_close(few.output.double(), exact, rtol=torch.finfo(x.dtype).eps, atol=1e-4)


@pytest.mark.parametrize("restride", RESTRIDES.values(), ids=RESTRIDES)
@pytest.mark.parametrize("scheme", ["row", "block"])
@pytest.mark.parametrize("m", [9, 200])
def test_any_strides_of_x_and_of_a_16_bit_scale(restride, scheme, m):
    x, weight = restride(NATIVE.make(m, 400)), random_fp8(NATIVE, scheme, 392, 400, size=0.05)
    scale = restride(weight.scale.to(NATIVE.dtype))
    found = fv.explain(fv.linear, x, fv.Quantized(weight.data, scale), backend="native")
    dense = fv.Quantized(weight.data, scale.float().contiguous())
    assert torch.equal(
        found.output, NATIVE.run(fv.linear, x.contiguous(), dense, config=found.meta["config"])
    )


@pytest.mark.parametrize("scheme", ["row", "block"])
@pytest.mark.parametrize("m", [4, 128, 1500])
def test_chained_calls_give_the_bits_of_a_synchronised_run(scheme, m):
    """Each kernel starts early, and each call's buffers are the last one's."""
    x, weight = NATIVE.make(m, 1024), random_fp8(NATIVE, scheme, 1024, 1024, size=0.015)

    def chain(pause):
        hidden = x
        for _ in range(200):
            hidden = fv.linear(hidden, weight, residual=x, backend="native")
            pause()
        return hidden

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    assert all(torch.equal(chain(lambda: None), expected) for _ in range(3))


def test_an_mlp_with_block_scales_quantises_its_hidden_rows_as_it_writes_them(record_property):
    record_property("runs", ("fp8_mlp", "native"))
    w1, w2 = [random_fp8(NATIVE, "block", *shape, size=0.04) for shape in ((1536, 400), (400, 1536))]
    for rows in (3000, 2990):
        x = NATIVE.make(rows, 400)
        whole = fv.explain(fv.mlp, x, w1, w2, residual=x)
        assert (whole.backend, whole.meta["launches"]) == ("native", 3)
        hidden = NATIVE.run(fv.linear, x, w1, activation="silu")
        assert torch.equal(whole.output, NATIVE.run(fv.linear, hidden, w2, residual=x))
