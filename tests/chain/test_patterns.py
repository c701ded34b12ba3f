"""Which norms join the product after them, which routers become one op, and the near misses of both."""

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from tests.compile.support import only_rewritten
from tests.programs.counting import fused_calls

SHAPES = {"x": (2, 4, 16), "w": (8, 16), "u": (8, 16), "g": (16,), "b": (8,), "many": (33, 16)}


class Given:
    def __init__(self):
        torch.manual_seed(0)
        vars(self).update({name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()})

    def norm(self, rows=None):
        return F.rms_norm(self.x if rows is None else rows, (16,), self.g, 1e-6)

    def gemma(self, weight):
        wide = self.x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * weight).type_as(self.x)

    def logits(self):
        return F.linear(self.norm().view(-1, 16), self.w)


def agrees(function, is_dynamic=False):
    """Gives the ops that ran."""
    ours, _ = only_rewritten(function)
    given, plain = Given(), Given()
    if is_dynamic:
        torch._dynamo.mark_dynamic(given.x, 1)
    with torch.no_grad(), fused_calls() as calls:
        found, expected = (ours(given), vars(given)), (function(plain), vars(plain))
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03)
    return calls


def after(change):
    def function(t):
        normed = t.norm()
        change(t, normed)
        return F.linear(normed, t.w)

    return function


def shares_its_weight(t):
    weight = 1 + t.g.float()
    return F.linear(t.gemma(weight), t.w), weight


def changes_gemmas_weight(t):
    weight = 1 + t.g.float()
    t.g.mul_(2)
    return F.linear(t.gemma(weight), t.w)


def is_its_own_residual(t):
    normed = t.norm()
    return normed + F.linear(normed, torch.cat([t.w, t.u]))


def gated(t):
    normed = t.norm()
    return F.relu(F.linear(normed, t.w)) * F.linear(normed, t.u)


# With the offset that the op must get, or None if the norm must stay apart.
NORMS = {
    "plain": (lambda t: F.linear(t.norm(), t.w, t.b), 0),
    "gated": (gated, 0),
    "fp8": (lambda t: fv.linear(t.norm(), fv.quantize(t.w, "row")), 0),
    "a residual in float32": (lambda t: fv.linear(t.norm(), t.w, residual=t.b.float()), 0),
    "no weight": (lambda t: F.linear(F.rms_norm(t.x, (16,)), t.w), 0),
    "gemma": (lambda t: F.linear(t.gemma(1.0 + t.g.float()), t.w), 1),
    "gemma's weight is needed too": (shares_its_weight, 0),
    "gemma's weight changes": (changes_gemmas_weight, None),
    "flattened": (lambda t: F.linear(t.norm().view(8, 16), t.w), 0),
    "the last token": (lambda t: F.linear(t.norm()[:, -1:, :], t.w), 0),
    "the last of many": (lambda t: F.linear(t.norm(t.many)[-1], t.w), 0),
    "many rows": (lambda t: F.linear(t.norm(t.many), t.w), None),
    "other rows": (lambda t: F.linear(t.norm().view(16, 8), t.w[:, :8]), None),
    "some features": (lambda t: F.linear(t.norm()[..., :8], t.w[:, :8]), None),
    "a view that x lacks": (
        lambda t: F.linear(t.norm(t.x.transpose(0, 1)).contiguous().view(8, 16), t.w),
        None,
    ),
    "a layer norm": (lambda t: F.linear(F.layer_norm(t.x, (16,), t.g), t.w), None),
    "two products": (lambda t: (F.linear(normed := t.norm(), t.w), F.linear(normed, t.u)), None),
    "its own residual": (is_its_own_residual, None),
    "x changes": (after(lambda t, normed: t.x.mul_(-1)), None),
    "the weight changes": (after(lambda t, normed: t.g[:4].zero_()), None),
    "the result changes": (after(lambda t, normed: normed[0].zero_()), None),
}


@pytest.mark.parametrize("name", NORMS)
def test_the_norms_that_join(name):
    function, offset = NORMS[name]
    calls = agrees(function)
    assert [each.options[-1] for each in calls if each.op.startswith("_rms_")] == [offset] * (
        offset is not None
    )


def routing(before=lambda each: each, after=lambda each: each, logits=Given.logits, **settings):
    def function(t):
        weights, ids = torch.topk(before(logits(t)), 3, **settings)
        return after(weights), ids

    return function


def softmax(logits):
    return logits.softmax(-1, torch.float32)


def renormalized(weights):
    return weights / weights.sum(-1, keepdim=True)


def in_place(weights):
    weights /= weights.sum(dim=-1, keepdim=True)
    return weights.bfloat16()


def keeps_its_logits(t):
    return (logits := t.logits()), *logits.float().sigmoid().topk(3)


def changes_the_normed_rows(t):
    rows = t.norm()
    rows[0] *= 2
    return softmax(F.linear(rows, t.w)).topk(3)[:]


def reads_the_normed_rows_first(t):
    rows = t.norm()
    return rows * 2, *softmax(F.linear(rows, t.w, t.b)).topk(3), rows


WHOLE, CHOICE = "_rms_router", "_top_experts"
# With the op, its scoring and whether it renormalises.
ROUTERS = {
    "qwen3": (routing(softmax, in_place), (WHOLE, "softmax", True)),
    "mixtral": (routing(lambda each: F.softmax(each.float(), -1), renormalized), (WHOLE, "softmax", True)),
    "gpt-oss": (routing(after=lambda each: F.softmax(each, 1, dtype=each.dtype)), (WHOLE, "softmax", True)),
    "not renormalised": (routing(softmax), (WHOLE, "softmax", False)),
    "sigmoid": (routing(lambda each: each.float().sigmoid(), renormalized), (WHOLE, "sigmoid", True)),
    "sigmoid after": (routing(after=torch.sigmoid), (WHOLE, "sigmoid", False)),
    "another sum": (routing(softmax, lambda w: w / w.sum(0, keepdim=True)), (WHOLE, "softmax", False)),
    "reads the normed rows first": (reads_the_normed_rows_first, (WHOLE, "softmax", False)),
    "many rows": (
        routing(softmax, logits=lambda t: F.linear(t.norm(t.many), t.w)),
        (CHOICE, "softmax", False),
    ),
    "no norm": (routing(softmax, logits=lambda t: F.linear(t.x, t.w)), (CHOICE, "softmax", False)),
    "a later weight": (
        routing(softmax, logits=lambda t: F.linear(t.norm(), -t.w)),
        (CHOICE, "softmax", False),
    ),
    "keeps its logits": (keeps_its_logits, (CHOICE, "sigmoid", False)),
    "changes the normed rows": (changes_the_normed_rows, (CHOICE, "softmax", False)),
    "the smallest": (routing(softmax, largest=False), None),
    "over the tokens": (routing(softmax, dim=0), None),
    "a softmax over the tokens": (routing(lambda each: each.float().softmax(0)), None),
    "a bias on the scores": (routing(lambda each: each.float().sigmoid() + torch.arange(8)), None),
    "no scores": (routing(), None),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_the_routers_that_are_found(name):
    function, expected = ROUTERS[name]
    calls = agrees(function)
    found = [(each.op, *each.options[-3:-1]) for each in calls if each.op in (WHOLE, CHOICE)]
    assert found == [expected] * bool(expected)


@pytest.mark.parametrize(
    "function", [NORMS["the last token"][0], ROUTERS["qwen3"][0]], ids=["head", "router"]
)
def test_a_dynamic_row_count_may_be_small(function):
    calls = agrees(function, is_dynamic=True)
    assert [each.op.startswith("_rms_") for each in calls] == [True]
