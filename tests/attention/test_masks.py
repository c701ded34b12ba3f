"""Triton leaves out the blocks that a prefill does not see. A NaN among their values would show otherwise."""

import pytest
import torch

import fused_vendor as fv
from tests.attention.support import check, judge, on_kernels
from tests.support import on_triton


def operands(target, queries, keys, batch=1, heads=1):
    return target.make(batch, heads, queries, 64), *target.make(2, batch, 1, keys, 64)


@on_triton()
@pytest.mark.sanitize
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window": (9, 150)}], ids=str)
def test_blocks_that_a_mask_hides_are_not_read(target, rows, band):
    q, k, v = operands(target, 70, 301, batch=2)
    mask = torch.ones(2, 1, rows, 301, dtype=torch.bool, device=target.device)
    mask[0, ..., 64:192] = mask[1, ..., :64] = mask[1, ..., 256:] = False
    mask[..., 200:210] = target.make(2, 1, rows, 10) > 0
    explained = fv.explain(fv.attention, q, k, v, mask, backend="triton", **band)
    assert explained.meta["kernel"] == "list_blocks+attention"
    v[0, :, 64:192] = v[1, :, :64] = v[1, :, 256:] = torch.nan
    assert torch.equal(target.run(fv.attention, q, k, v, mask, **band), explained.output)
    judge(target, explained.output, fv.attention, q, k, v.nan_to_num(), mask, **band)


@on_triton()
def test_blocks_outside_a_window_are_not_read(target):
    q, k, v = operands(target, 192, 260)
    expected = check(target, fv.attention, q, k, v, window=(30, 0))
    v[:, :, :64] = v[:, :, 192:] = torch.nan
    assert torch.equal(target.run(fv.attention, q, k, v, window=(30, 0))[:, :, 128:], expected[:, :, 128:])


@on_kernels()
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("queries", "keys", "mask_shape"), [(13, 70, (6, 13)), (3, 600, (6, 1)), (4, 70, (1, 4))]
)
def test_a_few_queries_of_heads_that_share_their_keys(target, queries, keys, mask_shape):
    """Triton stacks them. 6 heads of 13 fill more than a block, and 600 keys are split."""
    q, k, v = operands(target, queries, keys, heads=6)
    by_token = q.transpose(1, 2).contiguous().transpose(1, 2)
    check(target, fv.attention, q, k, v, target.make(*mask_shape, keys) > 0, sinks=target.make(6) + 4)
    added = target.make(*mask_shape, keys)
    check(target, fv.attention, by_token, k, v, added > 0 if target.backend == "native" else added)


@on_kernels(interpreted=False)
@pytest.mark.parametrize("length", [41, 93, 512, 1530])
@pytest.mark.parametrize("shape", ["causal", "window", "scattered"])
def test_padded_batches_under_one_dense_mask(target, length, shape):
    at = torch.arange(length, device=target.device)
    seen = {
        "causal": at <= at[:, None],
        "window": (at - at[:, None]).abs() <= 64,
        "scattered": target.make(4, length, length) > 2,
    }[shape]
    first = torch.tensor([0, length // 3, length - 1], device=target.device).view(3, 1, 1, 1)
    check(target, fv.attention, *operands(target, length, length, 3, 4), seen & (at >= first))
