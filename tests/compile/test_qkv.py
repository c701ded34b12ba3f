"""Which steps join the launch of q, k and v, and the near misses that must stay out of it."""

import pytest
import torch
import torch.nn.functional as F

from tests.compile.support import only_rewritten, rewritten

SHAPES = {
    "x": (2, 4, 16),
    **dict.fromkeys(("q", "k", "v"), (32, 16)),
    **dict.fromkeys(("cos", "sin"), (4, 8)),
    **dict.fromkeys(("g", "g2"), (8,)),
    **dict.fromkeys(("keys", "values"), (2, 4, 9, 8)),
}


class Given:
    def __init__(self):
        torch.manual_seed(0)
        vars(self).update({name: torch.randn(shape) for name, shape in SHAPES.items()})
        self.slots, self.start = torch.tensor([7, 0, 3, 4]), torch.tensor(2)

    def heads(self):
        return [F.linear(self.x, each).view(2, 4, 4, 8).transpose(1, 2) for each in (self.q, self.k, self.v)]


def halves(x):
    return torch.cat((-x[..., 4:], x[..., :4]), -1)


def neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def turning(step, k_step=None):
    def function(t):
        q, k, v = t.heads()
        return step(t, q), (k_step or step)(t, k), v

    return function


def rotary(t, x, partners=halves):
    return x * t.cos + partners(x) * t.sin


def normed(t, x, eps=1e-6):
    return F.rms_norm(x, (8,), t.g, eps)


def caching(t):
    q, k, v = t.heads()
    q, k = rotary(t, q), rotary(t, k)
    return q, t.keys.index_copy_(2, t.slots, k), t.values.index_copy_(2, t.slots, v)


def advances_its_position(t):
    q, k, v = t.heads()
    q, k = rotary(t, q), rotary(t, k)
    slots = torch.arange(4) + t.start
    t.start.add_(4)
    return q, t.keys.index_copy_(2, slots, k), t.values.index_copy_(2, slots, v)


def reads_its_cache_first(t):
    q, k, v = t.heads()
    q, k = rotary(t, q), rotary(t, k)
    t.keys.index_copy_(2, t.slots, k)
    old = t.values * 2
    return q, old, t.values.index_copy_(2, t.slots, v)


def caches_at_two_positions(t):
    q, k, v = t.heads()
    q, k = rotary(t, q), rotary(t, k)
    return q, t.keys.index_copy_(2, t.slots, k), t.values.index_copy_(2, t.slots + 1, v)


def keeps_the_unturned_key(t):
    q, k, v = t.heads()
    return rotary(t, q), rotary(t, k), v, k


def packed(order=(0, 1, 2), step=rotary):
    def function(t):
        ranges = F.linear(t.x, torch.cat([t.q, t.k, t.v]), torch.arange(96.0)).chunk(3, -1)
        q, k, v = [ranges[each].view(2, 4, 4, 8).transpose(1, 2) for each in order]
        return step(t, q), step(t, k), v

    return function


def of_some_features(count):
    def step(t, x):
        some, half = x[..., :count], count // 2
        partners = torch.cat((-some[..., half:], some[..., :half]), -1)
        return torch.cat((some * t.cos[:, :count] + partners * t.sin[:, :count], x[..., count:]), -1)

    return step


CASES = {
    "packed": (packed(), "qkv + rotary"),
    "packed in another order": (packed((2, 0, 1)), "qkv + rotary"),
    "packed with nothing to join": (packed(step=lambda t, x: x * 2), None),
    "all features, by number": (turning(of_some_features(8)), "qkv + rotary"),
    "some features": (turning(of_some_features(4)), "qkv"),
    "bare": (Given.heads, "qkv"),
    "halves": (turning(rotary), "qkv + rotary"),
    "neighbours": (turning(lambda t, x: rotary(t, x, neighbours)), "qkv + rotary"),
    "norm": (turning(lambda t, x: rotary(t, normed(t, x))), "qkv + rms_norm + rotary"),
    "cache": (caching, "qkv + rotary + cache"),
    "advances its position": (advances_its_position, "qkv + rotary + cache"),
    "reads its cache first": (reads_its_cache_first, "qkv + rotary"),
    "caches at two positions": (caches_at_two_positions, "qkv + rotary"),
    "keeps the unturned key": (keeps_the_unturned_key, "qkv"),
    "the norm comes second": (turning(lambda t, x: normed(t, rotary(t, x))), "qkv + rotary"),
    "two epsilons": (turning(normed, lambda t, x: normed(t, x, 0.5)), "qkv"),
    "two kinds of pair": (turning(rotary, lambda t, x: rotary(t, x, neighbours)), "qkv"),
    "two tables": (turning(rotary, lambda t, x: x * t.sin + halves(x) * t.cos), "qkv"),
    "the other half is negated": (
        turning(lambda t, x: rotary(t, x, lambda y: torch.cat((-y[..., :4], y[..., 4:]), -1))),
        "qkv",
    ),
    "a table for each head": (turning(lambda t, x: x * t.cos[:, None] + halves(x) * t.sin[:, None]), "qkv"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_steps_that_join(name):
    function, expected = CASES[name]
    ours, outcomes = only_rewritten(function)
    given, plain = Given(), Given()
    torch.testing.assert_close(
        (ours(given), vars(given)), (function(plain), vars(plain)), rtol=1e-4, atol=1e-4
    )
    assert [each for each in rewritten(outcomes) if "qkv" in each] == [expected] * bool(expected)
