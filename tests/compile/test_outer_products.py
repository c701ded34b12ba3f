"""A column times a row leaves no matmul for Inductor."""

import pytest
import torch

from fused_vendor.compile import outer_products
from fused_vendor.patterns.spellings import name_of
from tests.compile.support import FORCED, compiled


def run(function, *given):
    """The result, and whether a matmul is left."""
    names = []

    def rewrite(module, _):
        outer_products.multiply_elementwise(module.graph)
        names.extend(map(name_of, module.graph.nodes))
        module.recompile()
        return module

    return torch.compile(function, backend=rewrite, fullgraph=True, dynamic=True)(*given), "matmul" in names


@pytest.mark.parametrize(
    ("left", "right", "stays"),
    [
        ((2, 32, 1), (2, 1, 7), False),
        ((32, 1), (1, 7), False),
        ((3, 1, 5, 1), (4, 1, 7), False),
        ((2, 5, 1), (2, 1, 1), False),
        ((5, 2), (2, 7), True),
        ((1,), (1, 7), True),
        ((5, 1), (1,), True),
    ],
)
def test_the_values_and_strides_are_the_matmuls(left, right, stays):
    left, right = [torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]) for shape in (left, right)]
    result, has_matmul = run(lambda left, right: left @ right, left, right)
    assert has_matmul == stays
    torch.testing.assert_close(result, left @ right, atol=0, rtol=0, check_stride=True)


def test_autocast_still_rounds_the_operands():
    left, right = torch.randn(5, 1), torch.randn(1, 7)
    with torch.autocast("cpu"):
        result, has_matmul = run(lambda left, right: left @ right, left, right)
        assert has_matmul and torch.equal(result, left @ right)


@torch.no_grad()
def test_inductor_keeps_the_sign_of_zero():
    def function(x, left, right):
        return torch.nn.functional.linear(x, x).relu(), 1 / (left @ right)

    result = compiled(function, FORCED)(torch.randn(16, 16), -torch.ones(2, 5, 1), torch.zeros(2, 1, 3))
    assert result[1].isposinf().all()
