"""Which norms join the linear layer before them, and the near misses that must stay apart."""

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from tests.compile.support import compiled, only_rewritten, rewritten

SHAPES = {"x": (2, 4, 16), "w": (8, 16), "r": (2, 4, 8), "g": (8,), "b": (8,)}


class Given:
    def __init__(self):
        torch.manual_seed(0)
        vars(self).update({name: torch.randn(shape) for name, shape in SHAPES.items()})

    def total(self):
        return self.r + F.linear(self.x, self.w)

    def norm(self, rows):
        return F.layer_norm(rows, (8,), self.g, self.b)


def keeps_the_sum(t):
    total = t.total()
    early = total * 2
    return t.norm(total) + total, early


def keeps_a_view_of_the_sum(t):
    rows = t.total().view(8, 8)
    return t.norm(rows), rows


def changes_the_sum_later(t):
    total = t.total()
    return t.norm(total), total.sin_()


def changes_the_sum_first(t):
    total = t.total()
    total[0].sin_()
    return t.norm(total)


def changes_the_weight_first(t):
    total = t.total()
    t.g[:2].mul_(3)
    return t.norm(total)


def two_norms(t):
    total = t.total()
    return t.norm(total), F.rms_norm(total, (8,), t.b)


CASES = {
    "layer norm": (lambda t: t.norm(t.total()), "linear + layer_norm"),
    "rms norm": (lambda t: F.rms_norm(t.total(), (8,), t.g), "linear + rms_norm"),
    "a scale": (lambda t: t.norm(t.r + t.g * F.linear(t.x, t.w)), "linear + layer_norm"),
    "keeps the sum": (keeps_the_sum, None),
    "keeps a view of the sum": (keeps_a_view_of_the_sum, None),
    "changes the sum later": (changes_the_sum_later, None),
    "a view by keyword": (
        lambda t: t.norm(torch.reshape(input=t.total(), shape=(8, 8))),
        "linear + layer_norm",
    ),
    "two norms": (two_norms, None),
    "changes the sum first": (changes_the_sum_first, None),
    "changes the weight first": (changes_the_weight_first, None),
    "a later weight": (lambda t: F.layer_norm(t.total(), (8,), t.g.exp()), None),
    "an activation": (lambda t: t.norm(t.r + F.linear(t.x, t.w).relu()), None),
    "no residual": (lambda t: t.norm(F.linear(t.x, t.w)), None),
    "other rows": (lambda t: F.layer_norm(t.total().view(4, 16), (16,)), None),
}


@pytest.mark.parametrize("name", CASES)
def test_the_norms_that_join(name):
    function, expected = CASES[name]
    ours, outcomes = only_rewritten(function)
    given, plain = Given(), Given()
    torch.testing.assert_close((ours(given), vars(given)), (function(plain), vars(plain)))
    folded = [each for each in rewritten(outcomes).elements() if each.startswith("linear") and "norm" in each]
    assert folded == [expected] * bool(expected)


def test_our_own_norm_may_have_an_epsilon_that_changes():
    def function(t, eps):
        return fv.layer_norm(fv.linear(t.x, t.w, residual=t.r), t.g, t.b, eps=eps)

    ours, given = only_rewritten(function)[0], Given()
    for eps in (1e-5, 0.5, 2.0):
        torch.testing.assert_close(ours(given, eps), function(given, eps))


def adds_in_place(t):
    total = t.r * 2
    total += F.linear(t.x, t.w)
    return t.norm(total)


@pytest.mark.parametrize("function", [adds_in_place, lambda t: t.norm(t.total()).detach() + t.total()])
def test_training_gets_eagers_gradients(function):
    def gradients(each):
        given = Given()
        inputs = [value.requires_grad_() for value in vars(given).values()]
        return torch.autograd.grad(each(given).sin().sum(), inputs, allow_unused=True)

    torch.testing.assert_close(gradients(compiled(function)), gradients(function))
