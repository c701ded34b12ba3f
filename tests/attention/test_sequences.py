"""Lengths, offsets and pages: odd ones, and ones that are out of range."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.ops import packed_attention_reference
from tests.attention.native_cases import check_given_result
from tests.attention.support import (
    both_layouts,
    check,
    ints,
    judge,
    offsets,
    on_every_backend,
    on_kernels,
    packed_call,
)
from tests.support import HALF_DTYPES, Target, on_triton

LOWEST, HIGHEST = -(2**31), 2**31 - 1


@on_every_backend()
@pytest.mark.sanitize
@pytest.mark.parametrize("page", [None, 1, 16, 24, 256])
def test_lengths_of_nothing_one_and_a_whole_page(target, page):
    function, args = packed_call(target, [0, 1, 2, 3, 0, 4], [5, 1, 0, page or 64, 0, 67], page, heads=3)
    check(target, function, *args, causal=True)


@on_kernels(HALF_DTYPES, interpreted=False)
@both_layouts
@pytest.mark.parametrize("width", [8, 40, 64, 72, 80, 96, 128, 136, 256])
def test_head_sizes_in_a_mixed_batch(target, page, width):
    function, args = packed_call(target, [1, 333, 4, 1, 130], [900, 461, 70, 1, 130], page, 8, 2, width)
    for causal in (False, True):
        check(target, function, *args, causal=causal)


@on_kernels(interpreted=False)
@pytest.mark.parametrize("group", [1, 3, 7, 8, 71, 128])
@pytest.mark.parametrize("queries", [1, 3, 50])
def test_any_number_of_heads_share_their_keys(target, group, queries):
    function, args = packed_call(target, [queries, 1, queries], [700, 33, 64], 16, 2 * group, 2)
    check(target, function, *args)


@on_triton((torch.bfloat16, torch.float32))
def test_odd_head_sizes_and_a_group_that_blocks_cut(target):
    function, (q, k, v, *rest) = packed_call(target, [12], [70], 5, heads=7, width=20)
    check(target, function, q, k, v[..., :7], *rest)


@on_every_backend()
@pytest.mark.sanitize
@both_layouts
def test_rows_of_no_sequence_give_zeros(target, page):
    function, args = packed_call(target, [2, 3], [9, 20], page)
    padding = target.full((35, 2, 64), torch.nan)
    args[0], args[4 if page else 3] = torch.cat([padding[:3], args[0], padding]), offsets(target, [2, 3], 3)
    result = check(target, function, *args)
    assert not result[:3].any() and not result[8:].any()


@on_every_backend()
@both_layouts
def test_a_sequence_may_be_longer_than_the_hints_say(target, page):
    function, args = packed_call(target, [70, 1], [130, 5], page, heads=1)
    check(target, function, *args[: 6 if page else 5], *[1] * (1 if page else 2), causal=True)


@on_every_backend()
@pytest.mark.sanitize
def test_nan_in_its_neighbours_does_not_reach_a_sequence(target):
    function, args = packed_call(target, [3, 5, 2], [7, 30, 40])
    expected = check(target, function, *args)[3:8]
    for tensor, own in zip(args[:3], [slice(3, 8), slice(7, 37), slice(7, 37)], strict=True):
        tensor[: own.start] = tensor[own.stop :] = torch.nan
    assert torch.equal(target.run(function, *args)[3:8], expected)


@on_every_backend()
@pytest.mark.sanitize
def test_offsets_out_of_range_are_clamped(target):
    function, (q, k, v, *_) = packed_call(target, [9], [50])
    for of_q, of_k in [
        ([LOWEST, 4, 6, HIGHEST], [-7, 30, 10, HIGHEST]),
        ([0, 4, 99, 99], [45, 99, LOWEST, 9]),
    ]:
        check(target, function, q, k, v, ints(target, of_q), ints(target, of_k), 4, 50)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@on_triton()
def test_an_offset_of_q_that_falls_leaves_the_earlier_sequence_its_rows(target, backend):
    target = Target(backend, target.device, target.dtype)
    function, (q, k, v, _, of_k, *hints) = packed_call(target, [9], [10, 10, 10, 10])
    fallen, level = ints(target, [0, 5, 2, 7, 0]), ints(target, [0, 5, 5, 7, 7])
    judge(target, target.run(function, q, k, v, fallen, of_k, *hints), function, q, k, v, level, of_k, *hints)


@on_every_backend()
@pytest.mark.sanitize
def test_lengths_and_pages_out_of_range_are_clamped_and_pages_may_be_shared(target):
    q, (k, v) = target.make(5, 2, 64), target.make(2, 4, 16, 1, 64)
    table = ints(target, [[LOWEST, HIGHEST, 1], [2, 1, 0], [2, 1, HIGHEST], [4, -1, 2]])
    lengths = ints(target, [HIGHEST, LOWEST, 20, 49])
    check(target, fv.paged_attention, q, k, v, table, offsets(target, [1, 1, 2, 1]), lengths, 2)


@on_every_backend()
@pytest.mark.sanitize
def test_k_and_v_may_share_pages_with_the_heads_outside(target):
    function, (q, k, v, table, *rest) = packed_call(target, [1, 2], [40, 17], 16, 4, 2)
    k, v = torch.stack([k, v], 1).transpose(2, 3).contiguous().transpose(2, 3).unbind(1)
    check(target, function, q, k, v, table.repeat(1, 3)[:, : table.shape[1]], *rest)


@on_triton()
def test_pages_behind_the_window_are_not_read(target):
    """A serving engine gives them to other sequences."""
    function, args = packed_call(target, [2], [150], 16)
    expected = check(target, function, *args, window=(20, None))
    args[3][:, :8] = 0  # a page of NaN
    assert torch.equal(target.run(function, *args, window=(20, None)), expected)


@on_triton()
def test_empty_operands(target):
    q, rows, cache = target.make(3, 2, 64), target.make(0, 1, 64), target.make(2, 16, 1, 64)
    whole, none, table, four = (ints(target, each) for each in ([0, 3], [0], [[1]], [4]))
    for function, *args in [
        (fv.varlen_attention, q, rows, rows, whole, whole, 3, 3),
        (fv.varlen_attention, q, q, q, none, none, 0, 0),
        (fv.varlen_attention, q[:0], q, q, whole, whole, 0, 3),
        (fv.paged_attention, q, cache[:0], cache[:0], table, whole, four, 3),
        (fv.paged_attention, q, cache[:, :0], cache[:, :0], table, whole, four, 3),
        (fv.paged_attention, q, cache, cache, table[:, :0], whole, four, 3),
    ]:
        for backend in ("triton", "torch"):
            assert torch.equal(function(*args, backend=backend), torch.zeros_like(args[0]))


@both_layouts
def test_the_torch_path_works_in_steps(page, monkeypatch):
    monkeypatch.setattr(packed_attention_reference, "STEP_ELEMENTS", 20_000)
    target = Target("torch", "cpu", torch.float32)
    function, args = packed_call(target, [50, 1, 30], [60, 90, 30], page)
    check(target, function, *args, causal=True)


@on_kernels(interpreted=False)
@both_layouts
@pytest.mark.parametrize("queries", [1, 200])
def test_one_very_long_sequence_among_short_ones(target, page, queries):
    function, args = packed_call(target, [1, queries, 2, 1], [17, 100_000, 300, 1], page, 4, 2, 128)
    first = check(target, function, *args, causal=True)
    assert all(torch.equal(target.run(function, *args, causal=True), first) for _ in range(10))


@on_kernels(interpreted=False)
def test_more_than_65535_sequences(target):
    count = 70_000
    q, (k, v) = target.make(count, 2, 64), target.make(2, count, 1, 64)
    bounds = offsets(target, [1] * count)
    assert torch.equal(target.run(fv.varlen_attention, q, k, v, bounds, bounds, 1, 1), v.expand_as(q))


@pytest.mark.large
@on_kernels(interpreted=False)
@pytest.mark.parametrize("queries", [1, 200])
def test_a_cache_of_over_four_billion_elements(target, queries):
    function, (q, k, v, table, *rest) = packed_call(target, [queries, 1], [300, 40], 16, 8, 8, 128)
    cache = torch.empty(2**17 + 100, 2, 16, 8, 128, device=target.device, dtype=target.dtype)
    far = len(cache) - len(k)
    cache[far:, 0], cache[far:, 1] = k, v
    result = target.run(function, q, *cache.unbind(1), table + far, *rest)
    judge(target, result, function, q, k, v, table, *rest)


@on_every_backend()
@pytest.mark.sanitize
def test_the_result_can_go_into_a_given_tensor(target):
    check_given_result(target.device, target.backend, target.dtype)
