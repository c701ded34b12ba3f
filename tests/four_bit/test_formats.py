"""The two formats' values, rounding, stored forms and errors."""

import io
import pickle
import re
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import treespec_dumps, treespec_loads

import fused_vendor as fv
from fused_vendor.core.formats import FORMATS
from fused_vendor.core.formats.four_bit import pack
from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.qkv import QKV_LINEAR, QKV_LINEAR_INTO_CACHE
from fused_vendor.policy import backends as policy
from tests.four_bit.support import ACT_ORDER, E2M1, INT4, KINDS, MXFP4, REFERENCE, of_kinds
from tests.support import ROOT


def test_layout_1_is_what_a_lane_of_a_tensor_core_takes():
    """Saved weights hold these bits, so they can never change."""
    assert pack(torch.arange(32) // 2).tolist() == [
        each - 2**32 for each in (0xC840C840, 0xD951D951, 0xEA62EA62, 0xFB73FB73)
    ]
    codes = torch.randint(16, (3, 64))
    words = pack(codes).view(3, 2, 4)
    for register in range(4):
        pairs = words >> 4 * register & 0x000F000F
        assert torch.equal(pairs.view(torch.int16), codes.view(3, 2, 4, 8)[:, :, register].short())


@of_kinds()
def test_the_values_are_exact_and_rows_can_be_sliced_and_stacked(kind):
    weight, values = kind.random(REFERENCE, 3, 10, 576)
    assert weight.shape == (3, 10, 576) and weight.scheme == ("group" if kind.group else "row")
    assert torch.equal(weight.dequantize(torch.float64), values)

    def changed(change):
        zeros = None if weight.zeros is None else change(weight.zeros)
        return replace(weight, data=change(weight.data), scale=change(weight.scale), zeros=zeros)

    for change in (lambda each: each[:, 1::3], lambda each: torch.cat([each[:, 7:], each], 1)):
        assert torch.equal(changed(change).dequantize(torch.float32), change(values).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("symmetric", [True, False])
def test_int4_is_off_by_half_a_step_at_any_size(dtype, symmetric):
    info = torch.finfo(dtype)
    sizes = torch.tensor([0, info.tiny / 16, info.tiny, 1, info.max / 64])[:, None, None]
    values = ((torch.randn(5, 8, 160) + torch.arange(-4, 4)[:, None]) * sizes).to(dtype)
    for group in (32, 64, 128):
        weight = fv.quantize(values, "group", format="int4", group_size=group, symmetric=symmetric)
        assert (weight.scale.dtype, weight.dtype, weight.zeros is None) == (dtype, dtype, symmetric)
        steps = weight.scale.double().repeat_interleave(group, -1)[..., :160]
        assert ((weight.dequantize(torch.float64) - values).abs() <= 0.50001 * steps).all()
    assert fv.quantize(values, "row", format="int4", symmetric=symmetric).scale.shape == (5, 8, 1)


def test_mxfp4_rounds_to_the_nearest_and_ties_to_even():
    given = [*E2M1, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.9, 0.26, 0.74, 1.26, 1.74, 2.51, 3.49, 5.01, 0.24]
    nearest = [*E2M1, 0, 1, 1, 2, 2, 4, 4, 6, 0.5, 0.5, 1.5, 1.5, 3, 3, 6, 0]
    sizes = torch.tensor([1, -1, 2.0**-120, -(2.0**120)])[:, None]
    values, expected = [torch.tensor(each + [0] * 8) * sizes for each in (given, nearest)]
    weight = fv.quantize(values, "group", format="mxfp4")
    assert weight.scale.flatten().tolist() == [127, 127, 7, 247]
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize(
    "how", [{"format": "mxfp4"}, *[{"format": "int4", "symmetric": b} for b in (True, False)]], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_an_infinity_saturates_and_nan_spoils_only_its_group(how, dtype):
    values = torch.ones(2, 96, dtype=dtype)
    values[0, :2], values[1, 40] = torch.tensor([torch.inf, -torch.inf]), torch.nan
    result = fv.quantize(values, "group", group_size=32, **how).dequantize()
    assert result[0].isfinite().all() and result[0, 0] > 0.7 * torch.finfo(dtype).max
    assert result[1].isnan().tolist() == [False] * 32 + [True] * 32 + [False] * 32


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (64,), (0, 2, 32)], ids=str)
def test_odd_shapes(format, shape):
    weight = fv.quantize(torch.full(shape, -4.0), "group", format=format)
    assert torch.equal(weight.dequantize(), torch.full(shape, -4.0))


class Layer(torch.nn.Module):
    def forward(self, x, weight):
        return fv.linear(x, weight)


def saved(save, value):
    save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def test_what_is_saved_names_its_layout_and_another_is_refused(monkeypatch):
    x, (weight, values) = REFERENCE.make(3, 64), replace(ACT_ORDER, zeros=False).random(REFERENCE, 8, 64)
    program = torch.export.export(Layer(), (x, weight))
    assert "fused_vendor.int4_linear" in str(program.graph)
    files = saved(torch.save, weight), saved(torch.export.save, program), pickle.dumps(weight)
    assert torch.equal(torch.load(files[0]).dequantize(torch.float64), values)
    assert torch.equal(torch.export.load(files[1]).module()(x, pickle.loads(files[2])), fv.linear(x, weight))

    monkeypatch.setattr(FORMATS["int4"], "layout", 2)
    refusal = "saved in layout 1, but this fused_vendor reads only layout 2"
    for load in (torch.load, pickle.load):
        with pytest.raises(ValueError, match=refusal):
            load(io.BytesIO(files[2] if load is pickle.load else files[0].getvalue()))
    with pytest.raises(ValueError, match="saved in layout 7"):  # as an exported program stores its inputs
        treespec_loads(treespec_dumps(program.call_spec.in_spec).replace("int4 1", "int4 7"))


def test_what_was_stored_in_layout_1_opens():
    folder, x = ROOT / "tests" / "stored" / "packed-v1", torch.eye(160).half()
    cases = torch.load(folder / "weights.pt", weights_only=False)
    assert [*cases] == [*map(str, KINDS)]
    for case in cases.values():
        assert torch.equal(case["weight"].dequantize(), case["values"])
        assert torch.equal(case["layer"](x), case["values"].T)
        case["layer"].load_state_dict(case["state"])
    program, case = torch.export.load(folder / "program.pt2").module(), cases[str(ACT_ORDER)]
    assert torch.equal(program(x[7:8], case["weight"]), case["values"].T[7:8])


def test_mistakes_name_what_would_do():
    x, (w, _), (mx, _) = (
        REFERENCE.make(5, 160),
        INT4.random(REFERENCE, 8, 160),
        MXFP4.random(REFERENCE, 8, 160),
    )
    order, zeros, finer = torch.arange(160).int(), w.scale.byte(), replace(w, scale=mx.scale.half())

    def quantize(scheme="group", format="int4", tensor=x, **options):
        return lambda: fv.quantize(tensor, scheme, format=format, **options)

    for call, error, message in [
        (quantize(format="int3"), ValueError, "format must be one of ('fp8', 'int4', 'mxfp4')"),
        (quantize("block"), ValueError, "scheme must be one of ('row', 'group')"),
        (quantize("row", "mxfp4"), ValueError, "scheme must be one of ('group',)"),
        (quantize(group_size=16), ValueError, "group_size must be one of (128, 64, 32) for int4"),
        (quantize(format="mxfp4", group_size=64), ValueError, "group_size must be one of (32,) for mxfp4"),
        (
            quantize(tensor=x[:, :72]),
            ValueError,
            "tensor must have a multiple of 32 columns for int4, got 72",
        ),
        (quantize(symmetric="no"), TypeError, "symmetric must be True or False"),
        (quantize(zero_point=True), TypeError, "int4 takes the options ['group_size', 'symmetric']"),
        (quantize(format="mxfp4", symmetric=True), TypeError, "mxfp4 takes the options ['group_size']"),
        (lambda: replace(w, data=w.data.byte()), TypeError, "data must have dtype int32"),
        (lambda: replace(w, data=w.data[:, :9]), ValueError, "the codes in data must have a multiple of 32"),
        (
            lambda: replace(w, scale=w.scale.T),
            ValueError,
            "scale must have shape [8, 1] (row) or [8, 2] or [8, 3] or [8, 5]",
        ),
        (lambda: replace(w, scale=zeros), TypeError, "scale must have dtype float16 or bfloat16 or float32"),
        (lambda: replace(mx, scale=mx.scale.half()), TypeError, "scale must have dtype uint8"),
        (lambda: replace(w, zeros=zeros[:1]), ValueError, "zeros must have shape [8, 2]"),
        (lambda: replace(w, zeros=w.scale), TypeError, "zeros must have dtype uint8"),
        (lambda: replace(mx, zeros=mx.scale), ValueError, "zeros must be None, since mxfp4 has no zero"),
        (lambda: replace(w, order=order[1:]), ValueError, "order must have shape [160]"),
        (lambda: replace(w, order=order.long()), TypeError, "order must have dtype int32"),
        (lambda: replace(mx, order=order), ValueError, "order must be None, since mxfp4 keeps"),
        (lambda: fv.linear(x[:, :20], w), ValueError, "weight must have shape [N, 20], got [8, 160]"),
        (lambda: fv.linear(w, w), TypeError, "x must be a tensor with int4 weights"),
        (lambda: fv.moe(w, w, w, order, x), TypeError, "x must be a tensor with int4 weights"),
        (lambda: fv.mlp(x, w, mx), TypeError, "w2 must have w1's format, int4, got mxfp4"),
        (lambda: fv.gated_linear(x, w, finer), ValueError, "up_weight must have gate_weight's group size"),
    ]:
        with pytest.raises(error, match=f"^{re.escape(message)}"):
            call()


@of_kinds(INT4, MXFP4)
def test_auto_prefers_the_native_products(kind):
    for op in (LINEAR, GATED_LINEAR, QKV_LINEAR, QKV_LINEAR_INTO_CACHE):
        assert [*policy.preferred(op.in_format[kind.format], None)] == ["native", "triton"]


def test_the_pages_examples_run():
    _, *examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "four-bit.md").read_text(), re.DOTALL)
    exec("\n".join(examples), names := {})
    assert torch.equal(names["data"], pack(names["codes"]))
