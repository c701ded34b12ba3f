"""Each spelling that must match, and each near miss that must not. Either way the result is the same."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests.compile.support import only_rewritten, reasons, rewritten

# A case names its arguments from here.
SHAPES = {
    "x": (2, 5, 16),
    "x2": (2, 5, 16),
    "rows": (10, 16),
    "w": (24, 16),
    "w2": (24, 16),
    "wt": (16, 24),
    "packed": (48, 16),
    "square": (16, 16),
    "b": (24,),
    "b2": (24,),
    "r": (2, 5, 24),
    "per_batch": (2, 1, 24),
    "larger": (3, 2, 5, 24),
    "g": (16,),
    "g2": (16,),
    "shift": (1, 1, 16),
    "q": (2, 4, 5, 8),
    "k": (2, 4, 7, 8),
    "v": (2, 4, 7, 8),
    "k2": (2, 2, 7, 8),
    "v2": (2, 2, 7, 8),
    "mask": (2, 1, 5, 7),
    "image": (2, 3, 9, 8),
    "filters": (24, 3, 4, 4),
}
SDPA = F.scaled_dot_product_attention


def gelu_new(h, cubic=0.044715):
    return 0.5 * h * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (h + cubic * torch.pow(h, 3.0))))


def rms(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def repeated(k):
    return k[:, :, None].expand(2, 2, 2, 7, 8).reshape(2, 4, 7, 8)


def adds_in_place(x, w, r):
    h = F.linear(x, w)
    h += r
    return h


def adds_onto_a_copy(x, w, r):
    total = r * 2
    total += F.linear(x, w)
    return total


def adds_onto_its_input(x, w, r):
    r += F.linear(x, w)
    return r


def changes_x_before_the_add(x, w, r):
    h = F.linear(x, w)
    x.mul_(2)
    return h + r


def changes_a_view_of_the_weight(x, w):
    h = F.linear(x, w)
    w[0].zero_()
    return F.relu(h)


def changes_the_product_through_a_view(x, w, r):
    h = F.linear(x, w)
    h[0] = 1
    return h + r


def keeps_the_product(x, w):
    h = F.linear(x, w)
    return F.gelu(h), h


def gates_halves(x, packed):
    gate, up = F.linear(x, packed).chunk(2, -1)
    return up * F.silu(gate)


def gates_alternate_columns(x, packed):
    h = F.linear(x, packed)
    return F.gelu(h[..., ::2]) * h[..., 1::2]


def gates_halves_of_the_batch(x, w):
    gate, up = F.linear(x, w).chunk(2)
    return F.silu(gate) * up


def keeps_the_gate(x, w, w2):
    gate = F.silu(F.linear(x, w))
    return gate * F.linear(x, w2), gate


def keeps_the_variance(x):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-6), variance


def keeps_the_attention_weights(q, k, v):
    weights = torch.softmax(q @ k.transpose(-1, -2), -1)
    return weights @ v, weights


def leaves_autocast_before_the_add(x, w, r):
    with torch.autocast("cpu", torch.bfloat16):
        h = F.linear(x, w)
    return (h + r).bfloat16()


def transposes_in_place(x, square):
    return F.linear(x, square).transpose_(0, 1).relu()


# name: (function, what is rewritten, part of a reason that must be reported)
MATCHES = {
    "gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b)), ["linear + gelu"]),
    "gelu by erf": (
        lambda x, w: (lambda h: h * 0.5 * (1 + torch.erf(h / math.sqrt(2))))(F.linear(x, w)),
        ["linear + gelu"],
    ),
    "gelu by tanh": (lambda x, w: gelu_new(F.linear(x, w)), ["linear + gelu_tanh"]),
    "silu by sigmoid": (lambda x, w: (lambda h: h * h.sigmoid())(F.linear(x, w)), ["linear + silu"]),
    "relu in place": (lambda x, w: F.relu(F.linear(x, w), inplace=True), ["linear + relu"]),
    "every step": (
        lambda x, w, b, b2, r: r + b2 * F.silu(F.linear(x, w, b)),
        ["linear + silu + scale + residual"],
    ),
    "a gate for each batch": (
        lambda x, w, per_batch, r: r + per_batch * F.linear(x, w),
        ["linear + scale + residual"],
    ),
    "a constant scale": (lambda x, w, r: F.linear(x, w) * 0.5 + r, ["linear + scale + residual"]),
    "a number after the activation": (lambda x, w: F.linear(x, w).relu() * 2.0, ["linear + relu + scale"]),
    "idle dropout": (lambda x, w, r: F.dropout(F.linear(x, w), 0.1, False) + r, ["linear + residual"]),
    "a separate bias": (lambda x, wt, b: torch.relu(x @ wt + b), ["linear + relu"]),
    "addmm and a view": (
        lambda rows, wt, b, r: torch.addmm(b, rows, wt).view(2, 5, 24) + r,
        ["linear + residual"],
    ),
    "a permuted result": (
        lambda x, w, r: F.linear(x, w).permute(0, 2, 1) + r.permute(0, 2, 1),
        ["linear + residual"],
    ),
    "+=": (adds_in_place, ["linear + residual"]),
    "+= onto the residual": (adds_onto_a_copy, ["linear + residual"]),
    "gated": (lambda x, w, w2, b: F.silu(F.linear(x, w, b)) * F.linear(x, w2), ["gated_linear + silu"]),
    "gated halves": (gates_halves, ["gated_linear + silu"]),
    "gated alternate columns": (gates_alternate_columns, ["gated_linear + gelu"]),
    "layer_norm": (lambda x, g, g2: F.layer_norm(x, (16,), g, g2), ["layer_norm"]),
    "layer_norm spelled out": (
        lambda x, g, g2: g * centred(x) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt() + g2,
        ["layer_norm"],
    ),
    "adaLN": (lambda x, g, shift: F.layer_norm(x, (16,)) * (1 + g) + shift, ["layer_norm"]),
    "rms_norm": (lambda x, g: F.rms_norm(x * 1e-4, (16,), g), ["rms_norm"]),
    "rms_norm spelled out": (lambda x, g: g * rms(x), ["rms_norm"]),
    "1 + weight": (lambda x, g: (rms(x.float()) * (1.0 + g.float())).type_as(x), ["rms_norm"]),
    "sdpa": (lambda q, k, v, mask: SDPA(q, k, v, mask > 0, scale=0.2), ["attention"]),
    "causal sdpa": (lambda q, k, v: SDPA(q, k, v, is_causal=True), ["attention"]),
    "attention spelled out": (
        lambda q, k, v, mask: torch.softmax(q @ k.transpose(2, 3) / 3 + mask, -1) @ v,
        ["attention"],
    ),
    "masked_fill": (
        lambda q, k, v, mask: (q @ k.transpose(2, 3)).masked_fill(mask > 1, -math.inf).softmax(-1) @ v,
        ["attention"],
    ),
    "repeated heads": (lambda q, k2, v2: SDPA(q, repeated(k2), repeated(v2)), ["attention + grouped heads"]),
    "repeat_interleave": (
        lambda q, k2, v2: SDPA(q, k2.repeat_interleave(2, 1), v2.repeat_interleave(2, 1)),
        ["attention + grouped heads"],
    ),
    "patches": (
        lambda image, filters, b: F.conv2d(image, filters, b, stride=4),
        ["patch embedding", "linear"],
    ),
}
NEAR_MISSES = {
    "another cubic term": (lambda x, w: gelu_new(F.linear(x, w), 0.0447), ["linear"]),
    "a clamped gelu": (lambda x, w: F.gelu((30 * F.linear(x, w)).clamp(max=20)), ["linear + scale"]),
    "a kink beyond the test values": (
        lambda x, w: (lambda h: F.relu(h) - F.relu(h - 13))(F.linear(x, w)),
        ["linear"],
    ),
    "leaky relu": (lambda x, w: F.leaky_relu(F.linear(x, w), 1e-3), ["linear"]),
    "alpha": (lambda x, w, r: torch.add(r, F.linear(x, w), alpha=2), ["linear"]),
    "beta": (lambda rows, wt, b: torch.addmm(b, rows, wt, beta=2).relu(), []),
    "a subtraction": (lambda x, w, r: r - F.linear(x, w), ["linear"]),
    "an activation after the add": (lambda x, w, r: F.relu(F.linear(x, w) + r), ["linear + residual"]),
    "a larger residual": (lambda x, w, larger: F.linear(x, w) + larger, ["linear"], "does not broadcast"),
    "a residual in fp64": (lambda x, w, r: F.linear(x, w) + r.double(), ["linear"], "another dtype"),
    "an inexact scale": (lambda x, w: F.linear(x, w) * 0.22, ["linear"], "would be rounded"),
    "fp64": (lambda x, w: F.linear(x.double(), w.double()).relu(), [], "float64"),
    "the product is kept": (keeps_the_product, ["linear"], "other users"),
    "+= onto an input": (adds_onto_its_input, ["linear"], "overwrites its input"),
    "x changes": (changes_x_before_the_add, ["linear"], "changed in place"),
    "the weight changes": (changes_a_view_of_the_weight, ["linear"], "changed in place"),
    "the product changes": (changes_the_product_through_a_view, ["linear"], "other users"),
    "autocast ends": (leaves_autocast_before_the_add, ["linear"], "autocast"),
    "transpose_": (transposes_in_place, [], "shape in place"),
    "a gate on another x": (
        lambda x, x2, w, w2: F.silu(F.linear(x, w)) * F.linear(x2, w2),
        ["linear + silu + scale", "linear"],
    ),
    "halves of the batch": (gates_halves_of_the_batch, ["linear"]),
    "the gate is kept": (keeps_the_gate, ["linear + silu", "linear + scale"], "other users"),
    "a norm over another dimension": (lambda x: rms(x, dim=1), [], "formula"),
    "a norm over two dimensions": (lambda x: F.layer_norm(x, (5, 16)), [], "several dimensions"),
    "epsilon outside the root": (lambda x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1), [], "formula"),
    "an unbiased variance": (lambda x: centred(x) / (x.var(-1, keepdim=True) + 1e-5).sqrt(), [], "formula"),
    "only the variance is centred": (
        lambda x: x * (centred(x).pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt(),
        [],
        "formula",
    ),
    "another tensor's norm": (
        lambda x, x2: x2 * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
        [],
        "formula",
    ),
    "the variance is kept": (keeps_the_variance, [], "other users"),
    "softmax over the queries": (lambda q, k, v: (q @ k.transpose(2, 3)).softmax(-2) @ v, [], "logits"),
    "capped logits": (lambda q, k, v: (q @ k.transpose(2, 3)).tanh().softmax(-1) @ v, [], "logits"),
    "a finite fill": (
        lambda q, k, v, mask: (q @ k.transpose(2, 3)).masked_fill(mask > 0, -3).softmax(-1) @ v,
        [],
        "logits",
    ),
    "the weights are kept": (keeps_the_attention_weights, [], "other users"),
    "tiled heads": (lambda q, k2, v2: SDPA(q, k2.repeat(1, 2, 1, 1), v2.repeat(1, 2, 1, 1)), ["attention"]),
    "only k is repeated": (lambda q, k2, v: SDPA(q, repeated(k2), v), ["attention"]),
    "overlapping patches": (lambda image, filters: F.conv2d(image, filters, stride=2), []),
    "padded patches": (lambda image, filters: F.conv2d(image, filters, stride=4, padding=1), []),
}


def arguments_of(function):
    torch.manual_seed(0)
    return [torch.randn(SHAPES[name]) for name in inspect.signature(function).parameters]


def check(function, expected, reason="", **settings):
    ours, outcomes = only_rewritten(function, **settings)
    given, originals = arguments_of(function), arguments_of(function)
    result, wanted = ours(*given), function(*originals)
    assert sorted(rewritten(outcomes).elements()) == sorted(expected), outcomes
    assert reason in reasons(outcomes), outcomes
    loose = {"rtol": 2e-5, "atol": 2e-5} if tree_leaves(wanted)[0].dtype == torch.float32 else {}
    torch.testing.assert_close(result, wanted, check_stride=True, **loose)
    torch.testing.assert_close(given, originals)


@pytest.mark.parametrize("name", MATCHES)
def test_a_known_spelling_is_rewritten(name):
    check(*MATCHES[name])


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    check(*NEAR_MISSES[name])


def test_a_constant_that_changes_is_not_taken_for_what_it_was():
    def function(x, w, cubic):
        return gelu_new(F.linear(x, w), cubic)

    x, w = torch.randn(5, 16), torch.nn.Parameter(torch.randn(24, 16), requires_grad=False)
    ours, outcomes = only_rewritten(function, dynamic=True)
    for cubic in (0.044715, 0.3):
        torch.testing.assert_close(ours(x, w, cubic), function(x, w, cubic))
    assert rewritten(outcomes) == {"linear + gelu_tanh": 1, "linear": 1}


def test_active_dropout_keeps_its_random_numbers():
    def function(x, w, r):
        return F.dropout(F.linear(x, w), 0.5) + r

    ours, outcomes = only_rewritten(function)
    torch.testing.assert_close(ours(*arguments_of(function)), function(*arguments_of(function)))
    assert rewritten(outcomes) == {"linear": 1}


@torch.no_grad()
def test_sdpa_keeps_the_mixed_dtypes_that_autocast_allows():
    def function(q, k, v):
        q = q.transpose(1, 2)
        q = q * torch.rsqrt(q.pow(2).mean(-1, keepdim=True) + 1e-6)
        return F.scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2))

    q, k, v = torch.randn(3, 2, 8, 4, 16)
    ours, outcomes = only_rewritten(
        function, lambda match: "left" if "attention" in match.description() else None
    )
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(ours(q, k, v.bfloat16()), function(q, k, v.bfloat16()))
    assert rewritten(outcomes) == {"rms_norm": 1}
