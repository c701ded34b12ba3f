"""The record, and the rule that makes one."""

import copy
import itertools
import re

import pytest
import torch

import fused_vendor as fv
from fused_vendor.core.formats.fp8 import FP8
from tests.fp8.support import every_scheme


def regions(scheme, n, k):
    """The rows and columns under each scale, in the order of the scales."""
    height, width = {"tensor": (n, k), "row": (1, k), "group": (1, 128), "block": (128, 128)}[scheme]
    for row, col in itertools.product(range(0, n, height), range(0, k, width)):
        yield slice(row, row + height), slice(col, col + width)


@pytest.mark.parametrize(
    ("scheme", "shape"), [("tensor", ()), ("row", (130, 1)), ("group", (130, 3)), ("block", (2, 3))]
)
def test_each_scale_takes_its_own_values_to_448(scheme, shape):
    tensor = (torch.randn(300, 130) * torch.rand(300, 1) * torch.rand(130)).half().T
    quantized = fv.quantize(tensor, scheme)
    assert (quantized.scheme, quantized.scale.shape, quantized.dtype) == (scheme, shape, torch.float16)
    assert quantized.data.dtype == FP8 and quantized.data.is_contiguous() and quantized.scale.is_contiguous()
    values = quantized.dequantize(torch.float64)
    for scale, region in zip(quantized.scale.flatten(), regions(scheme, 130, 300), strict=True):
        assert scale.item() == pytest.approx(tensor[region].abs().max().item() / 448, rel=2e-7)
        assert torch.equal(values[region], quantized.data[region].double() * scale.item())
        # Half a step: a 16th of a normal value, or 2**-10 of the scale.
        limit = (tensor[region].double().abs() / 16).clamp(min=scale.item() * 2**-10)
        assert ((values[region] - tensor[region]).abs() <= limit).all()


@every_scheme
def test_experts_are_quantised_one_by_one(scheme):
    experts = torch.randn(3, 130, 140) * torch.tensor([1, 100, 0.01]).view(3, 1, 1)
    together, apart = fv.quantize(experts, scheme), [fv.quantize(each, scheme) for each in experts]
    assert together.scheme == scheme
    assert torch.equal(together.scale, torch.stack([each.scale for each in apart]))
    assert torch.equal(together.dequantize(), torch.stack([each.dequantize() for each in apart]))


@every_scheme
@pytest.mark.parametrize("shape", [(200,), (1, 1), (0, 200), (200, 0), (0, 3, 4)])
def test_vectors_and_empty_tensors(scheme, shape):
    tensor = torch.randn(shape)
    torch.testing.assert_close(fv.quantize(tensor, scheme).dequantize(), tensor, rtol=1 / 16, atol=1e-4)


@every_scheme
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_infinities_saturate_and_zeros_and_nan_stay(scheme, dtype):
    zeros = torch.zeros(2, 200, dtype=dtype)
    assert torch.equal(fv.quantize(zeros, scheme).dequantize(), zeros)

    with_nan = torch.full_like(zeros, 7.0)
    with_nan[0, 3] = torch.nan
    torch.testing.assert_close(
        fv.quantize(with_nan, scheme).dequantize(), with_nan, rtol=0, atol=0, equal_nan=True
    )

    zeros[0, :2] = torch.tensor([torch.inf, -torch.inf])
    saturated = fv.quantize(zeros, scheme)
    assert saturated.data[0, :3].tolist() == [448, -448, 0]
    torch.testing.assert_close(saturated.dequantize(torch.float32), zeros.nan_to_num().float())

    tiny = torch.full_like(zeros, torch.finfo(dtype).smallest_normal)
    torch.testing.assert_close(fv.quantize(tiny, scheme).dequantize(), tiny, rtol=1e-6, atol=0)


def test_a_wrong_scale_is_told_the_shapes_that_it_could_have_had():
    data = torch.zeros(130, 300, dtype=FP8)
    shapes = "[] or [1, 1] (tensor), [130, 1] (row), [130, 3] (group) or [2, 3] (block)"
    for shape in [(130,), (1, 130), (3, 2), (1,), (1, 3)]:
        with pytest.raises(ValueError, match=re.escape(f"scale must have shape {shapes} for data")):
            fv.Quantized(data, torch.ones(shape))
    with pytest.raises(ValueError, match=re.escape("[4] or [4, 1, 1] or [] (tensor), [4, 130, 1] (row)")):
        fv.Quantized(data.expand(4, 130, 300), torch.ones(130, 1))
    with pytest.raises(TypeError, match=r"^scale must have dtype .* got int32.*\[130, 1\] \(row\)"):
        fv.Quantized(data, torch.ones((), dtype=torch.int32))
    with pytest.raises(ValueError, match=r"^scale must be on cpu.* got meta.*\[130, 1\] \(row\)"):
        fv.Quantized(data, torch.ones((), device="meta"))


def test_other_mistakes():
    data, scale = torch.zeros(4, 4, dtype=FP8), torch.ones(())
    for call, error, message in [
        (
            lambda: fv.Quantized(data.to(torch.float8_e5m2), scale),
            TypeError,
            "data must have dtype float8_e4",
        ),
        (lambda: fv.Quantized(data[0, 0], scale), ValueError, "data must have at least one dimension"),
        (lambda: fv.Quantized(data, 1.0), TypeError, "scale must be a tensor, got float"),
        (lambda: fv.Quantized(data, scale, FP8), TypeError, "dtype must be"),
        (lambda: fv.quantize(data, "row"), TypeError, "tensor must have dtype"),
        (lambda: fv.quantize(scale, "row"), ValueError, "tensor must have at least one dimension"),
        (lambda: fv.quantize(data.float(), "channel"), ValueError, "scheme must be one of"),
        (lambda: fv.quantize(data.float(), "row", format="e5m2"), ValueError, "format must be one of .*fp8"),
        (lambda: fv.Quantized(data, scale, format="e5m2"), ValueError, "format must be one of .*fp8"),
        (lambda: fv.quantize(data.float(), "group", group_size=64), ValueError, "group_size must be one of"),
        (lambda: fv.Quantized(data, scale, zeros=scale), ValueError, "zeros must be None"),
    ]:
        with pytest.raises(error, match=f"^{message}"):
            call()


def test_a_record_is_saved_loaded_and_copied(tmp_path):
    quantized = fv.quantize(torch.randn(3, 200).half(), "group")
    torch.save(quantized, tmp_path / "weight.pt")
    for other in (torch.load(tmp_path / "weight.pt"), copy.deepcopy(quantized)):
        torch.testing.assert_close(other.dequantize(), quantized.dequantize(), rtol=0, atol=0)
