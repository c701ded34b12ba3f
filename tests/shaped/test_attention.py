import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fused_vendor as fv
from fused_vendor.core.checks import DTYPES
from fused_vendor.core.op import OPS
from fused_vendor.tools import accuracy
from tests.support import HALF_DTYPES, on_triton


def reference(q, k, v, mask, causal, scale):
    return OPS["attention"].reference(q, k, v, mask, None, causal, scale)


def operands(target, queries, keys, width=64, heads=2, k_heads=2):
    return target.make(2, heads, queries, width), *target.make(2, 2, k_heads, keys, width)


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (7, 7), (9, 4)])
@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "additive"])
def test_the_reference_has_sdpas_conventions(queries, keys, kind):
    q, (k, v) = torch.randn(2, 6, queries, 8).double(), torch.randn(2, 2, 2, keys, 8).double()
    bias = torch.randn(6, queries, keys).double()
    mask = {"boolean": bias > -1, "additive": bias}.get(kind)
    expected = F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", enable_gqa=True)
    torch.testing.assert_close(reference(q, k, v, mask, kind == "causal", None), expected)


@on_triton()
def test_one_causal_query_sees_only_the_first_of_five_keys(target):
    q, k, v = operands(target, 1, 5)
    assert torch.equal(target.check(fv.attention, q, k, v, causal=True), v[:, :, :1])


@on_triton()
@pytest.mark.sanitize
@pytest.mark.parametrize("mask_shape", [None, (2, 1, 1, 150), (6, 1, 150)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_one_query_with_grouped_heads(target, mask_shape, causal):
    q, k, v = operands(target, 5, 150, heads=6)
    mask = mask_shape and target.make(*mask_shape)
    for query in (q[:, :, -1:], q[:, :1, :1].expand(2, 6, 1, 64)):
        target.check(fv.attention, query, k, v[..., :40], mask, causal=causal)


def keys_between(target, first, end, keys):
    """`first` and `end` are lists: an entry for each batch, or a list in each for every query."""
    first, end = (torch.tensor(each, device=target.device).view(2, 1, -1, 1) for each in (first, end))
    position = torch.arange(keys, device=target.device)
    return (first <= position) & (position < end)


@on_triton()
@pytest.mark.sanitize
@pytest.mark.parametrize("spans", ["", "_k3"])
@pytest.mark.parametrize(
    ("queries", "keys", "first", "end"),
    [
        (1, 1100, [0, 0], [257, 1]),
        (1, 1100, [1030, 1099], [1100, 1100]),
        (1, 1100, [0, 1000], [0, 1050]),
        (3, 256, [64, 200], [128, 256]),
        (70, 300, [[*range(130, 200)], [0] * 70], [[*range(140, 210)], [0] * 69 + [300]]),
    ],
    ids=["static cache", "left padding", "no key", "whole blocks", "window"],
)
def test_keys_outside_what_the_mask_shows_are_not_read(target, spans, queries, keys, first, end):
    q, k, v = operands(target, queries, keys, 16, k_heads=1)
    mask = keys_between(target, first, end, keys)
    mask[..., 70:80] = False
    config = f"{'tma' if q.is_cuda else 'pointer'}_64x64_w4_s3{spans}_skip"
    result = target.check(fv.attention, q, k, v, mask, config=config)
    for batch in range(2):
        v[batch, :, : torch.tensor(first[batch]).min() // 64 * 64] = torch.nan
        v[batch, :, -(-torch.tensor(end[batch]).max() // 64) * 64 :] = torch.nan
    assert torch.equal(target.run(fv.attention, q, k, v, mask, config=config), result)


@on_triton((torch.bfloat16, torch.float32))
@pytest.mark.parametrize("width", [1, 40, 72, 80, 96, 256])
def test_head_sizes(target, width):
    target.check(fv.attention, *operands(target, 130, 150, width), causal=True)


@on_triton()
def test_a_head_size_over_256_is_left_to_torch(target):
    q, k, v = operands(target, 20, 20, 264)
    target.check_or_decline({"triton": "too_wide"}, fv.attention, q, k, v)
    torch.testing.assert_close(
        fv.attention(q, k, v), reference(q, k, v, None, False, None), rtol=0, atol=2**-5
    )


@on_triton(interpreted=False)
@pytest.mark.sanitize
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("masked", [False, True])
def test_every_config(target, width, masked):
    arguments = (
        *operands(target, 333, 461, width, heads=6),
        target.make(2, 1, 333, 461) > 0 if masked else None,
    )
    for config in target.configs(fv.attention, *arguments):
        target.check(fv.attention, *arguments, causal=not masked, config=config)


@on_triton(HALF_DTYPES, interpreted=False)
def test_it_is_as_accurate_as_sdpas_flash_kernel(target):
    q, k, v = operands(target, 2048, 2048, 128)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    yardstick = accuracy.Yardstick(
        accuracy.in_fp64(reference, (q, k, v, None, True, None)), flash, target.dtype
    )
    assert yardstick.violation(target.run(fv.attention, q, k, v, causal=True)) is None


@on_triton(DTYPES)
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_masked_rows(target, backend):
    q, k, v = operands(target, 3, 200)
    keep = torch.zeros(3, 200, dtype=torch.bool, device=target.device)
    keep[1, 170] = keep[2] = True
    lowest = torch.finfo(target.dtype).min
    for mask in (keep, target.full((3, 200), -torch.inf).masked_fill(keep, 0)):
        result = fv.attention(q, k, v, mask, backend=backend)
        assert result[:, :, 0].eq(0).all()
        # SDPA's fp32 kernel builds each product from three in TF32.
        slack = 1e-6 * (backend == "torch" and target.dtype == torch.float32)
        torch.testing.assert_close(result[:, :, 1], v[:, :, 170], rtol=slack, atol=0)
    mask = target.full((3, 200), lowest).masked_fill(keep, 0)
    expected = reference(q.float(), k.float(), v.float(), mask.float(), False, None)
    torch.testing.assert_close(
        fv.attention(q, k, v, mask, backend=backend).float(), expected, rtol=0, atol=2**-6
    )


@on_triton(DTYPES)
@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "keys"), [(3, 1024), (70, 1301)])
def test_few_queries_split_long_keys(target, queries, keys):
    q, (k, v) = target.make(1, queries, 32), target.make(2, 1, keys, 32)
    v = v[..., :24]
    assert fv.explain(fv.attention, q, k, v, backend="triton").meta["kernel"] == "attention+merge_spans"
    target.check(fv.attention, q, k, v, scale=2.0)
    target.check(fv.attention, q, k, v, target.make(queries, keys, scale=4))
    # The first query sees nothing, and the second has nothing in all spans but the last.
    keep = target.make(queries, keys) > 0
    keep[:2], keep[1, -1] = False, True
    for mask in (keep, target.full(keep.shape, -torch.inf).masked_fill(keep, 0)):
        result = target.check(fv.attention, q, k, v, mask)
        assert result[0, 0].eq(0).all()
        assert torch.equal(result[0, 1], v[0, -1])
    lowest = target.full(keep.shape, torch.finfo(target.dtype).min).masked_fill(keep, 0)
    expected = reference(q.float(), k.float(), v.float(), lowest.float(), False, None)
    torch.testing.assert_close(
        target.run(fv.attention, q, k, v, lowest).float(), expected, rtol=0, atol=2**-6
    )


@on_triton()
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "config", ["pointer_64x64_w4_s3", "pointer_64x64_w4_s3_k3", "pointer_64x64_w4_s3_k32"]
)
def test_a_pinned_config_gives_a_row_the_same_bits_in_any_batch(target, config):
    q, k, v = operands(target, 20, 600, 32)
    whole = target.check(fv.attention, q, k, v, config=config)
    alone = target.run(fv.attention, q[:1, :1, :2], k[:1, :1], v[:1, :1], config=config)
    assert torch.equal(alone, whole[:1, :1, :2])


@on_triton()
def test_causal_keys_are_not_split(target):
    with pytest.raises(ValueError, match=r"^config must be one that triton has"):
        target.run(fv.attention, *operands(target, 1, 600), causal=True, config="pointer_64x64_w4_s3_k2")


@on_triton()
def test_a_key_that_a_boolean_mask_hides_may_be_nan(target):
    q, k, v = operands(target, 20, 90)
    keep = torch.arange(90, device=target.device) < 70
    expected = target.check(fv.attention, q, k, v, keep)
    k[:, :, 70:] = torch.nan
    assert torch.equal(target.run(fv.attention, q, k, v, keep), expected)


@on_triton(HALF_DTYPES)
@pytest.mark.parametrize("scale", [0.0, 40.0])
def test_extreme_scales(target, scale):
    target.check(fv.attention, *operands(target, 40, 90), scale=scale, causal=True)


@on_triton()
def test_interleaved_heads_stay_so(target):
    q, k, v = target.make(3, 2, 30, 4, 16).transpose(2, 3)
    assert target.check(fv.attention, q, k, v).transpose(1, 2).is_contiguous()


@on_triton(interpreted=False)
def test_memory_is_linear_in_the_length(target):
    q, k, v = target.make(3, 1, 1, 2**16, 64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = target.run(fv.attention, q, k, v, causal=True)
    assert torch.cuda.max_memory_allocated() - before == result.nbytes
    expected = reference(q[:, :, -1:], k, v, None, False, None)
    torch.testing.assert_close(result[:, :, -1:], expected, rtol=0, atol=2**-11)


@on_triton(HALF_DTYPES)
@pytest.mark.parametrize("masked", [False, True])
def test_16_bit_gradients(target, masked):
    inputs = operands(target, 70, 90, heads=4)
    mask = (
        (target.make(70, 90) > 0).index_fill(0, torch.tensor([3], device=target.device), False)
        if masked
        else None
    )
    ours, exact = (
        [each.to(dtype).detach().requires_grad_() for each in inputs]
        for dtype in (target.dtype, torch.float64)
    )
    seed = target.make(*inputs[0].shape)
    target.run(fv.attention, *ours, mask, causal=True).backward(seed)
    reference(*exact, mask, True, None).backward(seed.double())
    for got, wanted in zip(ours, exact, strict=True):
        assert (got.grad - wanted.grad).norm() <= torch.finfo(target.dtype).eps * wanted.grad.norm()
