"""Each query picks out one key by a wide margin, so every configuration must give its value exactly."""

import pytest
import torch

import fused_vendor as fv
from tests.attention.support import both_layouts, on_kernels, pack

pytestmark = pytest.mark.sanitize


def codes(target, positions, width):
    """The product of two different ones is at least 512 less than that of two equal ones."""
    bits = positions[..., None] >> torch.arange(12, device=target.device) & 1
    return torch.nn.functional.pad(32 * bits - 16, (width - 12, 0)).to(target.dtype)


def picking(target, latest, keys, heads, k_heads, width):
    """q, k, v and the result, as [position, head, feature]. Query i picks a key up to `latest[i]`."""
    picks = (torch.rand(len(latest), heads, device=target.device) * (latest[:, None] + 1)).long()
    picks = picks.minimum(latest[:, None])
    picks[:, 0] = latest
    k = codes(target, torch.arange(keys, device=target.device)[:, None].expand(-1, k_heads), width)
    v = torch.randint(-100, 100, k.shape, device=target.device).to(target.dtype)
    own_head = torch.arange(heads, device=target.device) // (heads // k_heads)
    return codes(target, picks, width), k, v, v[picks, own_head]


def assert_exact_in_every_config(target, expected, function, *args, **kwargs):
    configs = target.configs(function, *args, **kwargs)
    for config in configs * (3 if expected.is_cuda else 1):
        torch.full_like(expected, torch.nan)  # the result gets this memory
        assert torch.equal(target.run(function, *args, scale=1.0, config=config, **kwargs), expected), config


def check_packed(target, page, queries, keys, heads, k_heads, width):
    parts = [
        picking(target, torch.arange(end - count, end, device=target.device), end, heads, k_heads, width)
        for count, end in zip(queries, keys, strict=True)
    ]
    *operands, expected = map(torch.cat, zip(*parts, strict=True))
    function, args = pack(target, *operands, queries, keys, page)
    assert_exact_in_every_config(target, expected, function, *args, causal=True)


@on_kernels()
def test_a_small_paged_batch(target):
    check_packed(target, 16, [9, 1], [70, 3], 2, 1, 64)


@on_kernels(interpreted=False)
@both_layouts
@pytest.mark.parametrize("width", [64, 72, 128, 256])
@pytest.mark.parametrize(
    ("queries", "keys"), [([1, 1], [3000, 17]), ([4, 333, 1], [900, 461, 2000])], ids=["decode", "mixed"]
)
def test_packed_sequences(target, page, width, queries, keys):
    check_packed(target, page, queries, keys, 8, 2, width)


@on_kernels(interpreted=False)
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("form", ["decode", "window", "mask"])
def test_dense_operands(target, width, form):
    queries, keys = (1, 3000) if form == "decode" else (333, 461)
    own = torch.arange(queries, device=target.device) + (keys - 1) * (form == "decode")
    q, k, v, expected = (each.transpose(0, 1)[None] for each in picking(target, own, keys, 8, 2, width))
    mask = torch.arange(keys, device=target.device) <= own[:, None] if form == "mask" else None
    window = (400, 0) if form == "window" else None
    assert_exact_in_every_config(target, expected, fv.attention, q, k, v, mask, window=window)
