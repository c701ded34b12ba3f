"""A mask is summarised once for all the layers that share it, and never read stale."""

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor.ops.shared_mask import MASK_SUMMARY, SUMMARIZED_ATTENTION
from tests.compile.support import only_rewritten
from tests.emulator import emulated
from tests.programs.counting import fused_calls
from tests.support import GPU, Target, on_triton


def masks(batch, queries, keys, device):
    """With blocks that are hidden, shown and mixed."""
    rows, cols = torch.arange(queries)[:, None], torch.arange(keys)
    padding = (cols >= torch.linspace(0, keys - 5, batch)[:, None])[:, None, None]
    banded = padding & (cols <= rows + keys - queries)
    by_head = torch.cat((banded, padding.expand_as(banded)), 1)
    return [
        padding.to(device),
        banded.to(device),
        by_head.to(device),
        banded[:1].to(device).expand_as(banded),
    ]


def check(target, forms, sizes):
    """The bits are those of plain attention. The second size is resized from the first."""
    options = {"backend": target.backend}
    for batch, queries, keys in sizes:
        q, (k, v) = target.make(batch, 2, queries, 40), target.make(2, batch, 1, keys, 40)
        for mask in masks(batch, queries, keys, q.device):
            expected, form = fv.attention(q, k, v, mask, **options), forms[mask.shape[1] - 1]
            for summary in (MASK_SUMMARY.call(mask, form, **options), MASK_SUMMARY.reference(mask, form)):
                result = SUMMARIZED_ATTENTION.call(q, k, v, mask, None, summary, None, form, **options)
                assert torch.equal(result, expected)
            # It is the summary that counts: this one hides every key.
            summary = torch.zeros_like(summary)
            assert not SUMMARIZED_ATTENTION.call(q, k, v, mask, None, summary, None, form, **options).any()


@on_triton((torch.float16,))
def test_triton_reads_shared_lists(target):
    check(target, ["lists_64x64"] * 2, [(2, 20, 131), (2, 70, 71)])


@pytest.mark.compile
@pytest.mark.thorough
def test_the_native_prefill_reads_shared_bits_in_the_emulator():
    with emulated(sm_count=4):
        check(
            Target("native", "cpu", torch.float16),
            ["bits_64x128", "bits_128x128"],
            [(2, 20, 259), (3, 100, 131)],
        )


@pytest.mark.gpu
def test_the_native_prefill_reads_shared_bits():
    check(
        Target("native", GPU, torch.bfloat16),
        ["bits_64x128", "bits_128x128"],
        [(2, 20, 259), (7, 1530, 1530)],
    )


@on_triton((torch.float16,))
def test_a_summary_in_another_form_is_ignored(target):
    for keys in (70, 75):
        q, k, mask = target.make(1, 1, 20, 16), target.make(1, 1, keys, 16), target.make(1, 1, 20, keys) > 0
        summary = torch.zeros_like(MASK_SUMMARY.reference(mask, "bits_64x128"))
        result = SUMMARIZED_ATTENTION.call(
            q, k, k, mask, None, summary, None, "bits_64x128", backend="triton"
        )
        assert torch.equal(result, fv.attention(q, k, k, mask, backend="triton"))


def same_tensor(x, shown):
    for _ in range(3):
        x = F.scaled_dot_product_attention(x, x, x, shown[:, None, None].expand(-1, 1, x.shape[2], -1))
    return x


def built_in_each_layer(x, shown):
    for _ in range(3):
        mask = torch.cat((shown[:, :4], shown.new_ones(len(x), x.shape[2] - 4)), 1)
        x = F.scaled_dot_product_attention(x, x, x, mask[:, None, None])
    return x


def changed_half_way(x, shown):
    for _ in range(2):
        x = same_tensor(x, shown)
        shown[:, 1:].logical_not_()
    return x


@pytest.mark.parametrize(
    ("layers", "summaries"), [(same_tensor, 1), (built_in_each_layer, 1), (changed_half_way, 2)]
)
@torch.no_grad()
def test_each_call_of_a_graph_summarises_each_mask_once(layers, summaries):
    function, _ = only_rewritten(layers, dynamic=True)
    for length in (20, 23):
        x, shown = torch.randn(2, 3, length, 8), torch.rand(2, length) > 0.5
        shown[:, 0] = True
        with fused_calls() as calls:
            torch.testing.assert_close(function(x, shown.clone()), layers(x, shown))
        ops = [each.op for each in calls]
        assert ops.count("_mask_summary") == summaries and ops.count("_summarized_attention") == 3 * summaries
