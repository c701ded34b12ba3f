import pytest
import torch

import fused_vendor as fv
from tests.support import HALF_DTYPES, on_row_targets


@on_row_targets(opencl=True)
def test_the_variance_is_the_biased_one(target):
    result = target.run(fv.layer_norm, target.tensor([1, 2, 3]))
    torch.testing.assert_close(result, target.tensor([-1.2247, 0, 1.2247]), rtol=0, atol=1e-4)


@on_row_targets((torch.float32,), opencl=True)
@pytest.mark.parametrize("width", [768, 32768, 100001])
def test_a_large_mean_costs_no_accuracy(target, width):
    result = target.check(fv.layer_norm, 100 + target.make(4, width, scale=0.01))
    assert result.std().item() == pytest.approx(0.953, abs=0.01)


@on_row_targets(opencl=True)
@pytest.mark.parametrize("width", [777, 5120, 40001])
def test_a_constant_row_normalises_to_zero(target, width):
    x = target.tensor([1000.1, 0.3, -77.7, 12345.6])[:, None].repeat(1, width)
    assert not target.run(fv.layer_norm, x).any()
    if target.backend != "opencl":
        assert not target.run(fv.add_layer_norm, x, x.float() / 3)[0].any()


@on_row_targets((torch.float32,), opencl=True)
def test_a_leading_outlier_costs_no_accuracy(target):
    x = target.make(4, 32768)
    x[:, 0] = 1e4
    target.check(fv.layer_norm, x)


@on_row_targets((torch.float16,))
@pytest.mark.parametrize("width", [768, 40000])
def test_statistics_neither_overflow_nor_underflow_in_fp16(target, width):
    weight, bias = target.make(width), target.make(width)
    assert torch.equal(target.run(fv.rms_norm, target.full((width,), 300), weight), weight)
    assert torch.equal(target.run(fv.layer_norm, target.full((width,), 0), weight, bias, 1e-12), bias)


@on_row_targets(HALF_DTYPES)
@pytest.mark.parametrize(
    ("fused", "plain"), [(fv.add_layer_norm, fv.layer_norm), (fv.add_rms_norm, fv.rms_norm)]
)
def test_the_rounded_sum_is_what_is_normalised(target, fused, plain):
    # Rounding the sum loses most of x, so the unrounded sum would normalise to something else.
    x = target.make(8, 768, scale=64 * torch.finfo(target.dtype).eps)
    residual = target.full((8, 768), 100)
    normed, total = target.run(fused, x, residual)
    assert torch.equal(total, x + residual)
    torch.testing.assert_close(normed, target.run(plain, total))


@on_row_targets((torch.bfloat16,))
def test_an_fp32_residual_keeps_the_sum_in_fp32(target):
    x, residual = target.make(8, 768), target.make(8, 768).float() / 3
    normed, total = target.check(fv.add_layer_norm, x, residual, target.make(768))
    assert normed.dtype == target.dtype
    assert torch.equal(total, x.float() + residual)


@on_row_targets((torch.bfloat16,))
@pytest.mark.parametrize("function", [fv.layer_norm, fv.rms_norm])
def test_nan_spoils_its_own_row_only(target, function):
    x = target.make(5, 100)
    x[2, 7] = torch.nan
    assert target.run(function, x).isnan().sum(-1).tolist() == [0, 0, 100, 0, 0]
