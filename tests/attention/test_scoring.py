"""Windows, caps and sinks mean the same in all three ops, on every back end."""

import math

import pytest
import torch

import fused_vendor as fv
from tests.attention.support import both_layouts, check, on_every_backend, on_kernels, pack, packed_call
from tests.support import HALF_DTYPES, on_triton

BANDS = {
    "causal window": {"causal": True, "window": (70, None)},
    "both sides": {"causal": False, "window": (3, 66)},
    "own key": {"causal": False, "window": (0, 0)},
    "only left": {"causal": False, "window": (5, None)},
    "only right": {"causal": False, "window": (None, 5)},
    "causal beats right": {"causal": True, "window": (2**31 - 2**17, 9)},
}


def dense(target, queries, keys, heads=2, k_heads=1, batch=1):
    return target.make(batch, heads, queries, 64), *target.make(2, batch, k_heads, keys, 64)


def one_sequence(target, layout, q, k, v):
    """Any of the ops on [position, head, feature], with every key in sight."""
    if layout == "dense":
        operands = [each.transpose(0, 1)[None] for each in (q, k, v)]
        return lambda **options: target.run(fv.attention, *operands, **options)[0].transpose(0, 1)
    function, args = pack(target, q, k, v, [len(q)], [len(k)], 16 if layout == "paged" else None)
    return lambda **options: target.run(function, *args, causal=False, **options)


every_layout = pytest.mark.parametrize("layout", ["dense", "varlen", "paged"])


@on_every_backend()
@pytest.mark.parametrize("band", BANDS)
def test_a_dense_window_starts_at_the_first_key(target, band):
    check(target, fv.attention, *dense(target, 150, 140, heads=1), **BANDS[band])


@on_every_backend()
@pytest.mark.parametrize(("band", "page"), [*zip(BANDS, [None, 16] * 3, strict=True)])
def test_a_packed_window_ends_at_the_last_key(target, band, page):
    function, args = packed_call(target, [70, 9], [200, 4], page, heads=1)
    check(target, function, *args, **BANDS[band])


@on_kernels(HALF_DTYPES, interpreted=False)
@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_every_option_together_on_long_sequences(target, band, softcap):
    options = BANDS[band] | {"softcap": softcap, "sinks": target.make(6), "scale": 0.2}
    for queries, keys in [(700, 650), (1, 900), (5, 900)]:
        operands = dense(target, queries, keys, 6, 2, batch=2)
        additive = [target.make(6, 1, keys)] * (target.backend != "native")
        for mask in (None, target.make(2, 1, queries, keys) > -1, *additive):
            check(target, fv.attention, *operands, mask, **options)
    for page in (None, 16):
        function, args = packed_call(target, [300, 1, 4, 90], [700, 1500, 333, 20], page, 6, 2)
        check(target, function, *args, **options)


@on_every_backend()
def test_the_cap_comes_before_the_masks(target):
    """Capped afterwards, a hidden key would come back with the logit -0.5."""
    bias = target.make(20, 70, scale=3).masked_fill(target.make(20, 70) > 0, -math.inf)
    mask = bias.isfinite() if target.backend == "native" else bias
    check(target, fv.attention, *dense(target, 20, 70), mask, causal=True, softcap=0.5)


@on_every_backend()
@every_layout
def test_a_sink_is_neither_scaled_nor_capped(target, layout):
    """Three keys with a logit of 0 and a value of 1, so a sink of log(3) halves the result."""
    sinks = torch.tensor([math.log(3), math.log(9), -math.inf, 200.0], device=target.device)
    run = one_sequence(target, layout, target.full((2, 4, 64), 0), *target.full((2, 3, 1, 64), 1))
    expected = target.tensor([0.5, 0.25, 1, 0])[:, None].expand(2, 4, 64)
    torch.testing.assert_close(run(sinks=sinks, scale=7.0, softcap=0.1), expected, rtol=1e-6, atol=1e-30)


@on_kernels()
def test_a_sink_counts_once_when_keys_are_split_and_heads_are_packed(target):
    sinks = target.tensor([7.0, -math.inf, 5.0, 6.0])
    check(target, fv.attention, *dense(target, 1, 600, 4, 2), sinks=sinks)
    check(target, fv.attention, *dense(target, 1, 40, 4, 2), sinks=sinks.float())
    function, args = packed_call(target, [1], [600], 16, 4, 1)
    check(target, function, *args, sinks=sinks)


@on_every_backend()
@both_layouts
def test_a_query_that_sees_no_key_gives_zeros_with_any_sink(target, page):
    function, args = packed_call(target, [5, 2], [2, 0], page)
    result = check(target, function, *args, causal=True, sinks=target.tensor([-math.inf, 3.0]))
    assert not result[:3].any() and not result[5:].any() and result[3:5].any(-1).all()


@on_every_backend()
@every_layout
def test_logits_of_any_size(target, layout):
    """One key is far ahead of the others, or all are equally far behind zero."""
    k, v = target.full((70, 1, 64), 200), target.make(70, 1, 64)
    k[66] = 240
    ahead = one_sequence(target, layout, target.full((2, 1, 64), 200), k, v)
    ones = torch.ones_like(v)
    behind = one_sequence(target, layout, target.full((2, 1, 64), -200), target.full(k.shape, 200), ones)
    for scale in (0.3, 1e20):
        assert torch.equal(ahead(scale=scale, sinks=target.tensor([50.0])), v[66].expand(2, 1, 64))
        torch.testing.assert_close(behind(scale=scale), ones[:2], rtol=2**-7, atol=0)


@on_triton((torch.float32,))
@pytest.mark.parametrize("softcap", [0.01, 4.0, 1e6])
def test_a_cap_of_any_size_keeps_float32s_accuracy(target, softcap):
    check(target, fv.attention, *dense(target, 20, 60, heads=1), softcap=softcap)
