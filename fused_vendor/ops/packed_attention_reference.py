"""Attention on packed sequences in plain torch, with no shape that depends on the offsets' values.

The queries are cut into blocks that each lie within one sequence. Every block gathers as many keys as a
sequence can have, and masks those that are not its own. That needs no synchronisation, but takes time for all
of those keys. Blocks are taken a few at a time, which bounds the memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.ops.attention_scoring import Scoring
from fused_vendor.ops.common import widened

BLOCK_SIZES = (256, 64, 16, 4)
STEP_ELEMENTS = 2**24  # of logits and gathered keys


@dataclass(frozen=True)
class Keys:
    """Where each sequence's keys are. `most` bounds the lengths, and `indices` takes sequences and positions."""

    lengths: Tensor
    most: int
    indices: Callable[[Tensor, Tensor], tuple[Tensor, ...]]

    @classmethod
    def packed(cls, k: Tensor, offsets: Tensor) -> "Keys":
        rows = k.shape[0]
        offsets = offsets.long().clamp(0, rows)
        lengths = (offsets[1:] - offsets[:-1]).clamp(min=0)
        return cls(lengths, rows, lambda owner, at: ((offsets[owner, None] + at).clamp(max=rows - 1),))

    @classmethod
    def paged(cls, cache: Tensor, table: Tensor, lengths: Tensor) -> "Keys":
        pages, size = cache.shape[:2]
        most = table.shape[1] * size if pages else 0

        def indices(owner: Tensor, at: Tensor) -> tuple[Tensor, ...]:
            return table[owner[:, None], at // size].long().clamp(0, pages - 1), at % size

        return cls(lengths.long().clamp(0, most), most, indices)


def attend(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, keys: Keys, sinks: Tensor | None, scoring: Scoring,
    is_eager: bool,
) -> Tensor:  # fmt: skip
    """`is_eager` says that no tracer or transform is at work."""
    (tokens, heads, width), (k_heads, v_width), sequences = q.shape, v.shape[-2:], keys.lengths.shape[0]
    if tokens == 0 or sequences == 0 or keys.most == 0 or heads == 0:
        # Sums of nothing keep the result in autograd's graph.
        return q.new_zeros(tokens, heads, v_width) + q[:0].sum() + k[:0].sum() + v[:0].sum()
    can_read = is_eager and q.is_cpu
    most = max(1, int(keys.lengths.max())) if can_read else keys.most
    fitting = [
        each for each in BLOCK_SIZES if each * sequences <= tokens and each * heads * most <= STEP_ELEMENTS
    ]
    size = fitting[0] if fitting else 1

    # The rows before the first sequence and after the last count as two more sequences, with no keys.
    offsets = offsets.long().clamp(0, tokens).cummax(0).values
    starts = F.pad(offsets, (1, 0))
    ends = torch.cat([offsets, offsets.new_full((1,), tokens)])
    lengths = F.pad(keys.lengths, (1, 1))
    # This leaves each sequence enough blocks, and their number does not depend on the offsets.
    first_blocks = starts // size + torch.arange(sequences + 2, device=q.device)
    count = tokens // size + sequences + 2

    def attend_blocks(first: int, end: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        blocks = torch.arange(first, end, device=q.device)
        owner = torch.searchsorted(first_blocks, blocks, right=True) - 1
        rows = (starts[owner] + (blocks - first_blocks[owner]) * size)[:, None]
        rows = rows + torch.arange(size, device=q.device)
        length, last = lengths[owner, None], ends[owner, None]
        at = torch.arange(max(1, int(length.max())) if can_read else most, device=q.device)
        visible = scoring.band((rows - last + length)[..., None], at)
        visible = visible & (rows < last)[..., None] & (at < length)[:, None]  # [block, query, key]

        # What takes no part may hold NaN, which a weight or a gradient of zero would not remove.
        queries = torch.where(visible.any(2)[..., None, None], q[rows.clamp(max=tokens - 1)], 0)
        indices, is_seen = (
            keys.indices((owner - 1).clamp(0, sequences - 1), at),
            visible.any(1)[..., None, None],
        )
        k, v = (torch.where(is_seen, each[indices], 0).transpose(1, 2) for each in (k, v))

        group = heads // k_heads
        queries = queries.transpose(1, 2).unflatten(1, (k_heads, group)).flatten(2, 3)
        products = (widened(queries) @ widened(k).mT).unflatten(2, (group, size))
        sinks = None if sinks is None else sinks.reshape(k_heads, group, 1, 1)
        weights = scoring.weights(products, width, visible[:, None, None], sinks)
        result = (weights.to(v.dtype).flatten(2, 3) @ v).unflatten(2, (group, size))
        result = result.flatten(1, 2).transpose(1, 2)
        return torch.where(visible.any(2)[..., None, None], result, 0).flatten(0, 1)

    per_block = most * (size * heads + k_heads * (width + v_width))
    steps = 1
    while steps < count and count * per_block > steps * STEP_ELEMENTS:
        steps *= 2
    bounds = [(step * count // steps, (step + 1) * count // steps) for step in range(steps)]
    needs_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (q, k, v, sinks))
    run = _recomputed(attend_blocks) if is_eager and needs_grad and steps > 1 else attend_blocks
    slots = torch.cat([run(first, end, q, k, v, sinks) for first, end in bounds if first < end])

    rows = torch.arange(tokens, device=q.device)
    owner = torch.searchsorted(starts, rows, right=True) - 1
    return slots[first_blocks[owner] * size + rows - starts[owner]].contiguous()


def _recomputed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Or autograd would keep the logits of all steps."""
    from torch.utils.checkpoint import checkpoint

    return lambda *arguments: checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
