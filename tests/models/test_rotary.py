"""`optimize` runs a block's rotary embedding in one launch, and any other formula as it is written."""

import operator

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fused_vendor as fv
from fused_vendor.runtime import dispatch


@pytest.fixture
def rotations(monkeypatch):
    """For each launch, whether its pairs are interleaved."""
    found, real = [], dispatch._run_plan

    def spy(op, tensors, options, *rest):
        names = [each.split()[1] for each in op.option_schema]
        found.extend([options[names.index("interleaved")]] if "rotary" in op.name else ())
        return real(op, tensors, options, *rest)

    monkeypatch.setattr(dispatch, "_run_plan", spy)
    return found


def halves(x):
    return torch.cat((-x[..., 4:], x[..., :4]), dim=-1)


def neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def partial(x, cos, sin):
    turned, kept = x[..., :4], x[..., 4:]
    partners = torch.cat((-turned[..., 2:], turned[..., :2]), -1)
    return torch.cat((turned * cos[:, :4] + partners * sin[:, :4], kept), -1)


def asks_for_a_type(x, cos, sin):
    first, second = x[..., :4], x[..., 4:]
    result = x * cos + torch.cat((-second, first), -1) * sin
    return result if isinstance(first, torch.Tensor) else -result


def transposes_in_place(x, cos, sin):
    first = x[..., :4]
    result = x * cos + halves(x) * sin
    x.transpose_(2, 3)
    return result, first + 1


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.q, self.formula = nn.Linear(16, 16), formula

    def forward(self, x, cos, sin):
        return self.formula(self.q(x).view(2, -1, 2, 8).transpose(1, 2), cos, sin)


def assert_unchanged(formula, table_shape=(8, 8), table_dtype=torch.bfloat16):
    block = Block(formula).bfloat16().eval()
    inputs = torch.randn(2, 8, 16).bfloat16(), *torch.randn(2, *table_shape).to(table_dtype)
    with torch.no_grad():
        expected = block(*inputs)
        fv.optimize(block)
        result = block(*inputs)
    assert {*map(type, tree_leaves(result))} == {torch.Tensor}
    torch.testing.assert_close(result, expected, rtol=0.02, atol=0.04)


ROTATIONS = {
    "halves": (lambda x, cos, sin: x * cos + halves(x) * sin, False),
    "chunks": (lambda x, c, s: x * c + torch.cat((-x.chunk(2, -1)[1], x.chunk(2, -1)[0]), -1) * s, False),
    "a half's type is asked for": (asks_for_a_type, False),
    "x is returned": (lambda x, cos, sin: (x * cos + halves(x) * sin, x), False),
    "half of the features": (partial, False),
    "neighbours": (lambda x, cos, sin: x * cos + neighbours(x) * sin, True),
    "widened": (lambda x, cos, sin: (x.float() * cos + neighbours(x).float() * sin).to(x.dtype), True),
    "type_as": (lambda x, cos, sin: (x.float() * cos + halves(x).float() * sin).type_as(cos), False),
}
NEAR_MISSES = {
    "the other half is negated": lambda x, cos, sin: x * cos + torch.cat((-x[..., :4], x[..., 4:]), -1) * sin,
    "unequal parts": lambda x, cos, sin: x * cos + torch.cat((-x[..., 2:], x[..., :2]), -1) * sin,
    "along the tokens": lambda x, cos, sin: x * cos + torch.cat((-x[:, :, 4:], x[:, :, :4]), 2) * sin,
    "another view": lambda x, cos, sin: x * cos + halves(x.transpose(2, 3)) * sin,
    "another batch": lambda x, cos, sin: x[:1] * cos + halves(x[1:]) * sin,
    "stacked halves": lambda x, c, s: x * c + torch.stack((-x[..., 4:], x[..., :4]), -1).flatten(-2) * s,
    "it stays wide": lambda x, cos, sin: x.float() * cos + halves(x).float() * sin,
    "another cast": lambda x, cos, sin: (x.float() * cos + halves(x).float() * sin).to(torch.float16),
    "x is changed": lambda x, cos, sin: x * cos + halves(x) * (x.zero_() + sin),
    "a half twice": lambda x, cos, sin: x * cos + torch.cat((-x[..., :4], x[..., :4]), -1) * sin,
    "joined neighbours": lambda x, cos, sin: x * cos + torch.cat((-x[..., 1::2], x[..., ::2]), -1) * sin,
    "x is transposed in place": transposes_in_place,
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_a_spelling(name, rotations):
    formula, interleaved = ROTATIONS[name]
    assert_unchanged(formula)
    assert rotations == [interleaved]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss(name, rotations):
    assert_unchanged(NEAR_MISSES[name])
    assert not rotations


@pytest.mark.parametrize("change", [lambda x, half: operator.ipow(half, 2), lambda x, half: x.unsqueeze_(0)])
def test_a_half_is_a_view_from_the_moment_it_is_taken(change):
    def formula(x, cos, sin):
        half, turned = x[..., :4], x * cos + halves(x) * sin
        change(x, half)
        return turned, x + 1, half + 1

    assert_unchanged(formula)


def test_a_half_has_other_uses_too(rotations):
    def formula(x, cos, sin):
        first = x[..., :4]
        return (
            x * cos + halves(x) * sin,
            1 - first,
            first // 2,
            cos[:, :4] + first,
            torch.exp(first),
            first.tanh(),
        )

    assert_unchanged(formula)
    assert rotations == [False]


@pytest.mark.parametrize(("shape", "dtype"), [((8, 8), torch.float32), ((3, 1, 1, 8, 8), torch.bfloat16)])
def test_tables_that_would_change_the_results_dtype_or_shape(shape, dtype, rotations):
    assert_unchanged(ROTATIONS["halves"][0], shape, dtype)
    assert not rotations


def test_a_table_that_learns_gets_its_gradient(rotations):
    block = Block(ROTATIONS["halves"][0]).eval().requires_grad_(False)
    inputs = torch.randn(2, 8, 16), torch.randn(8, 8), torch.randn(8, 8, requires_grad=True)
    expected = torch.autograd.grad(block(*inputs).sum(), inputs[2])
    fv.optimize(block)
    torch.testing.assert_close(torch.autograd.grad(block(*inputs).sum(), inputs[2]), expected)
    assert not rotations
