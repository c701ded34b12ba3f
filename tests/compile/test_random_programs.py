"""Random programs around the patterns, full of views and writes, must give what they give in eager."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.compile.support import only_rewritten, rewritten

# Every value is [4, 4, 4], so that any step can follow any other.
EXPRESSIONS = [
    *["F.linear({a}, w, bias)", "F.linear({a}, w2)", "{a} @ w"] * 2,
    *["{a} + {b}", "{a} * {b}", "{a} + bias", "{a} * bias", "{a} * 0.5"],
    *["F.silu({a})", "F.relu({a})", "{a} * {a}.sigmoid()", "F.silu(F.linear({a}, w)) * F.linear({a}, w2)"],
    *["{a}.transpose(0, 2)", "{a}.permute(1, 0, 2)", "{a}.contiguous()", "{a}[:]", "{a}.float()"],
    *["{a}.reshape(16, 4).view(4, 4, 4)", "{a}[:1].expand(4, 4, 4) + 0"],
    *["F.layer_norm({a}, (4,), bias, eps=0.1)", "{a} * ({a}.square().mean(-1, True) + 0.1).rsqrt()"],
    *["F.scaled_dot_product_attention({a}, {b}, {b})", "({a} @ {b}.transpose(1, 2)).softmax(-1) @ {b}"],
    *["{a}.add_({b}.clone())", "{a}.mul_(bias)", "{a}.relu_()", "F.silu({a}, inplace=True)"],
]
STATEMENTS = ["{a}[0] = 1", "{a}[1].neg_()", "w.mul_(0.5)", "bias.add_(1)", "{a} += F.linear({b}, w)"]


def program(seed):
    chance, names, lines = random.Random(seed), ["x", "y"], []
    for step in range(14):
        operands = {
            "a": names[-1] if chance.random() < 0.75 else chance.choice(names),
            "b": chance.choice(names),
        }
        if chance.random() < 0.12:
            lines.append(chance.choice(STATEMENTS).format(**operands))
        else:
            lines.append(f"t{step} = {chance.choice(EXPRESSIONS).format(**operands)}")
            names.append(f"t{step}")
    lines.append(f"return {names[-1]}, {chance.choice(names)}")
    return "def function(x, y, w, w2, bias):\n" + "".join(f"    {line}\n" for line in lines)


def arguments():
    torch.manual_seed(0)
    return [torch.randn(shape) / 2 for shape in ((4, 4, 4), (4, 4, 4), (4, 4), (4, 4), (4,))]


def check(seed):
    """Returns how many rewrites took in more than a bare product."""
    source, scope = program(seed), {"F": F}
    exec(source, scope)
    ours, outcomes = only_rewritten(scope["function"])
    given, originals = arguments(), arguments()
    results, expected = ours(*given), scope["function"](*originals)
    close = {"rtol": 1e-4, "atol": 1e-4, "msg": lambda message: f"{message}\n{source}"}
    torch.testing.assert_close((results, given), (expected, originals), check_stride=True, **close)
    for each in (results, expected):  # shows which tensors share their memory
        each[0].add_(1)
    torch.testing.assert_close((results, given), (expected, originals), **close)
    return sum(count for what, count in rewritten(outcomes).items() if what != "linear")


@pytest.mark.parametrize("first", [0, 15])
def test_results_strides_and_writes_are_eagers(first):
    assert sum(map(check, range(first, first + 15))) >= 15
