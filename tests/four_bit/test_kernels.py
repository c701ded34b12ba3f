"""The dense and gated products on 4-bit weights."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor.core.op import operators
from fused_vendor.runtime import plan_cache
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools import accuracy
from tests.compile.support import only_rewritten, rewritten
from tests.four_bit.support import (
    ACT_ORDER,
    INT4,
    MXFP4,
    REFERENCE,
    Kind,
    assert_as_accurate,
    configs,
    of_kinds,
    on_both_back_ends,
    on_triton,
)
from tests.support import GPU, HALF_DTYPES, RESTRIDES, Target, targets

ZEROS = replace(INT4, zeros=True)
INTERPRETED = ("int4_linear", "mxfp4_gated_linear", "int4_mlp")


def every_code(kind, target, k):
    """Each code in each column, under each zero point."""
    codes = (torch.arange(16)[:, None] + torch.randint(16, (k,))) % 16
    parts, _ = kind.random(REFERENCE, 16, k, exact=True)
    zeros = (torch.arange(16)[:, None] + torch.arange(parts.scale.shape[1])).byte() % 16
    return kind.weight(target, codes, parts.scale, zeros if kind.zeros else None)


def check_every_code(target, kind, only_default=False):
    """A row of x picks one column, so the result is the weight. The interpreter picks some of them."""
    k = 2880 if target.device == GPU else 160
    (gate, values), (up, up_values) = every_code(kind, target, k), every_code(kind, target, k)
    picked = torch.arange(k) if target.device == GPU else torch.arange(32) * 5
    x = torch.eye(k, dtype=target.dtype)[picked].to(target.device)
    for config in [None] if only_default else configs(target, f"{kind.format}_linear", x, gate):
        out = target.full((len(x), 16), torch.nan)
        assert torch.equal(target.run(fv.linear, x, gate, out=out, config=config), values.T[picked]), config
    for config in [None] if only_default else configs(target, f"{kind.format}_gated_linear", x, gate, up):
        result = target.run(fv.gated_linear, x, gate, up, activation=None, config=config)
        assert torch.equal(result, (values * up_values).T[picked].to(target.dtype)), config


@pytest.mark.sanitize
@on_both_back_ends
@of_kinds()
def test_every_code_is_exact_in_every_configuration(target, kind):
    check_every_code(target, kind)


@of_kinds(INT4, ZEROS, MXFP4)
@pytest.mark.usefixtures("bfloat16_interpreted")
def test_every_code_is_exact_in_interpreted_bfloat16(kind):
    check_every_code(Target("triton", "cpu", torch.bfloat16), kind, only_default=True)


@pytest.mark.parametrize("target", targets(["triton"], [torch.float32]))
@of_kinds(ZEROS, MXFP4)
def test_every_code_is_exact_in_float32(target, kind):
    check_every_code(target, kind, only_default=True)


@on_both_back_ends
@of_kinds()
def test_the_error_is_at_most_that_of_linear_on_the_dequantised_weight(target, kind):
    on_gpu = [(1, 4096, 4096), (17, 2880, 2880), (300, 1536, 576), (4096, 1000, 2880)]
    for m, n, k in on_gpu if target.device == GPU else [(9, 60, 576)]:
        x, (weight, values) = target.make(m, k), kind.random(target, n, k)
        for rows in (x, x.abs()):
            assert_as_accurate(target.run(fv.linear, rows, weight), F.linear, rows, values)


@on_both_back_ends
@pytest.mark.parametrize("group", [128, None])
def test_zero_points_of_0_and_15_and_scales_of_0_or_subnormal(target, group):
    """With K = 2880 the last group is half full."""
    shape, kind = (24, 23 if group else 1), Kind("int4", group)
    scale = torch.tensor([0, 2.0**-24, 3 * 2.0**-20, 0.01]).half().repeat(6)[:, None].expand(shape)
    zeros = (torch.arange(24) // 4 % 2 * 15).byte()[:, None].expand(shape)
    weight, values = kind.weight(target, torch.randint(16, (24, 2880)), scale, zeros)
    x = (target.make(3, 2880) * 4).round() * 16  # so that every sum of codes is exact
    held = (
        values if target.backend == "triton" else values.to(target.dtype).double()
    )  # Triton scales its sums
    result, exact = target.run(fv.linear, x, weight), x.double() @ held.T
    assert not result[:, ::4].any()
    assert ((result - exact).abs() <= accuracy.ulp(exact, target.dtype)).all()


@on_both_back_ends
def test_the_smallest_and_largest_powers_of_mxfp4_and_its_nan(target):
    scale = torch.tensor([0, 1, 127, 252, 255]).byte()[:, None]
    weight, values = MXFP4.weight(target, torch.arange(32).repeat(5, 1) % 16, scale)
    values[4] = torch.nan
    result = target.run(fv.linear, torch.eye(32, device=target.device), weight)
    torch.testing.assert_close(result, values.T.float(), rtol=0, atol=0, equal_nan=True)


@on_both_back_ends
@of_kinds(ZEROS, MXFP4)
def test_an_infinity_in_x_gives_no_finite_result_and_k_may_be_0(target, kind):
    x, (weight, _) = target.make(3, 96), kind.random(target, 20, 96)
    x[1, 70] = torch.inf
    assert target.run(fv.linear, x, weight).isfinite().sum(-1).tolist() == [20, 0, 20]
    bias, empty = target.make(20), fv.quantize(target.make(20, 0), "group", format=kind.format)
    assert torch.equal(
        target.run(fv.linear, x[:, :0], empty, bias, activation="relu"), bias.relu().expand(3, 20)
    )


def parity_cases():
    for name in operators():
        for target in targets(["triton"], HALF_DTYPES, interpreted=name in INTERPRETED):
            if name.startswith(("int4", "mxfp4", "extended")):
                yield pytest.param(name, *target.values, id=f"{name}-{target.id}", marks=target.marks)


@pytest.mark.sanitize
@pytest.mark.parametrize(("name", "target"), list(parity_cases()))
def test_every_epilogue(name, target, record_property):
    """The interpreter gets a few of each sample's rows."""
    op = operators()[name]
    if target.device == GPU:
        record_property("runs", (name, target.backend))

    def make(*shape, scale=1.0):
        return target.make(*[5 if size in (50, 70, 140, 150) else size for size in shape], scale=scale)

    for sample in op.samples(target.make if target.device == GPU else make):
        tensors, options = bind(op, *sample.args, **sample.kwargs)
        (yardstick,) = accuracy.yardsticks(op.reference, (*tensors, *options))
        assert not yardstick.violation(target.run(op.function, *sample.args, **sample.kwargs)), sample.name


@on_triton
@pytest.mark.parametrize("restride", ["transposed", "odd_rows", "stepped", "shifted"])
def test_any_strides_give_the_same_bits(target, restride):
    x, (weight, _) = target.make(2, 3, 128).round(), ACT_ORDER.random(target, 20, 128, exact=True)
    change = RESTRIDES[restride]
    moved = replace(
        weight, **{name: change(getattr(weight, name)) for name in ("data", "scale", "zeros", "order")}
    )
    assert torch.equal(target.run(fv.linear, change(x), moved), fv.linear(x, weight, backend="torch"))


@on_triton
@pytest.mark.usefixtures("cold_plans")
def test_a_plan_serves_other_row_counts(target, monkeypatch):
    (gate, _), (up, _) = (
        ACT_ORDER.random(target, 72, 64),
        replace(ACT_ORDER, order=False).random(target, 72, 64),
    )

    def check(batch, length):
        x, residual = target.make(batch, length, 64), target.make(batch, 1, 72)
        for function, args, kwargs in (
            (fv.linear, (gate,), {"residual": residual}),
            (fv.gated_linear, (gate, up), {}),
        ):
            wide = {name: each.float() for name, each in kwargs.items()}
            expected = function(
                x.float(), *[each.dequantize(torch.float32) for each in args], **wide, backend="torch"
            )
            result = function(x, *args, **kwargs, backend="triton")
            torch.testing.assert_close(result.float(), expected, rtol=0.02, atol=0.02)

    check(2, 3)
    monkeypatch.setattr(plan_cache, "make_plan", None)
    check(3, 2)


@of_kinds(ACT_ORDER, MXFP4)
def test_gradients_are_those_of_the_dequantised_weight(kind):
    x, (weight, values) = torch.randn(5, 64, requires_grad=True), kind.random(REFERENCE, 8, 64)
    grads = [
        torch.autograd.grad(fv.linear(x, each, activation="gelu").sum(), x)
        for each in (weight, values.float())
    ]
    torch.testing.assert_close(*grads)


@torch.no_grad()
def test_rewrites_cut_a_weights_rows_but_neither_its_order_nor_its_columns():
    x, (packed, _) = torch.randn(5, 64), ACT_ORDER.random(REFERENCE, 64, 64)
    down, _ = Kind("int4", None).random(REFERENCE, 64, 96)

    def block(x):
        gate, up = fv.linear(x, packed).chunk(2, -1)
        return fv.linear(torch.cat([F.silu(gate) * up, x], -1), down) + x

    ours, outcomes = only_rewritten(block)
    torch.testing.assert_close(ours(x), block(x))
    assert {*rewritten(outcomes)} == {"int4_gated_linear + silu", "int4_linear + residual"}


@pytest.mark.gpu
@of_kinds(ACT_ORDER, MXFP4)
def test_auto_takes_native_and_a_graph_follows_new_values(kind):
    target = Target("triton", GPU, torch.bfloat16)
    x, (weight, values) = target.make(4, 2880), kind.random(target, 512, 2880)
    assert fv.explain(fv.linear, x, weight).backend == "native"
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [fv.linear(x, weight, backend=each) for each in ("native", "triton")]
    x.normal_()
    graph.replay()
    for result in results:
        assert_as_accurate(result, F.linear, x, values)
