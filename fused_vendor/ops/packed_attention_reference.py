"""Attention on packed sequences in plain torch, with no shape that depends on the offsets' values.

The queries are cut into blocks that each lie within one sequence. Every block gathers as many keys as a
sequence can have, and masks those that are not its own. That needs no synchronisation, but takes time for all
of those keys. Blocks are taken a few at a time, which bounds the memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.ops.attention_scoring import Scoring
from fused_vendor.ops.common import widened

BLOCK_SIZES = (256, 64, 16, 4)
STEP_ELEMENTS = 2**24  # of logits and gathered keys


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor | None
    q_offsets: Tensor
    k_lengths: Tensor  # with no table, offsets
    sinks: Tensor | None

    @property
    def most_keys(self) -> int:
        if self.table is None or self.k.shape[0] == 0:
            return self.k.shape[0]
        return self.table.shape[1] * self.k.shape[1]

    @property
    def is_empty(self) -> bool:
        return 0 in (self.q.shape[0], self.q.shape[1], self.q_offsets.shape[0] - 1, self.most_keys)


class Step(NamedTuple):
    """Some blocks. Whatever takes no part is zero here: a weight of zero would not remove a NaN."""

    rows: Tensor  # [block, query]: of q
    keys: tuple[Tensor, ...]  # each [block, key]: together they index k and v
    visible: Tensor  # [block, 1, query of each head, key]
    q: Tensor  # [block, head of k, query of each head, feature]
    k: Tensor  # [block, head of k, key, feature]
    v: Tensor
    sinks: Tensor | None


class Blocks:
    def __init__(self, given: Operands, scoring: Scoring, can_read: bool) -> None:
        """With `can_read`, the lengths are at hand, and blocks gather no more keys than they need."""
        self.given, self.scoring, self.can_read = given, scoring, can_read
        (tokens, heads, _), self.sequences = given.q.shape, given.q_offsets.shape[0] - 1
        self.k_heads, self.group = given.k.shape[-2], heads // given.k.shape[-2]
        lengths = self.first_keys = given.k_lengths.long().clamp(0, given.most_keys)
        if given.table is None:
            lengths = (lengths[1:] - lengths[:-1]).clamp(min=0)
        self.most = max(1, int(lengths.max())) if can_read else given.most_keys
        fitting = [each for each in BLOCK_SIZES if each * self.sequences <= tokens]
        self.size = [*[each for each in fitting if each * heads * self.most <= STEP_ELEMENTS], 1][0]

        # The rows before the first sequence and after the last count as two more sequences, with no keys.
        offsets = given.q_offsets.long().clamp(0, tokens).cummax(0).values
        self.starts = F.pad(offsets, (1, 0))
        self.ends = torch.cat([offsets, offsets.new_full((1,), tokens)])
        self.lengths = F.pad(lengths, (1, 1))
        # This leaves each sequence enough blocks, and their number does not depend on the offsets.
        self.first_blocks = self.starts // self.size + self._range(0, self.sequences + 2)
        self.count = tokens // self.size + self.sequences + 2

    def _range(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end, device=self.given.q.device)

    def _key_indices(self, sequence: Tensor, at: Tensor) -> tuple[Tensor, ...]:
        k, table = self.given.k, self.given.table
        if table is None:
            return ((self.first_keys[sequence] + at).clamp(max=k.shape[0] - 1),)
        pages = table[sequence, at // k.shape[1]].long().clamp(0, k.shape[0] - 1)
        return pages, (at % k.shape[1]).expand_as(pages)

    def by_group(self, tensor: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        """Those rows of a tensor like q, in the form of a step's q."""
        grouped = tensor[rows].transpose(1, 2).unflatten(1, (self.k_heads, self.group)).flatten(2, 3)
        return torch.where(visible.any(-1, keepdim=True), grouped, 0)

    def by_row(self, tensor: Tensor, visible: Tensor) -> Tensor:
        """From the form of a step's q to [block, query, head, feature]."""
        tensor = torch.where(visible.any(-1, keepdim=True), tensor, 0)
        return tensor.unflatten(2, (self.group, self.size)).flatten(1, 2).transpose(1, 2)

    def _step(self, blocks: Tensor) -> Step:
        q, k, v, *_, sinks = self.given
        owner = torch.searchsorted(self.first_blocks, blocks, right=True)[:, None] - 1
        rows = self.starts[owner] + (blocks[:, None] - self.first_blocks[owner]) * self.size
        rows, length, end = rows + self._range(0, self.size), self.lengths[owner], self.ends[owner]
        at = self._range(0, max(1, int(length.max())) if self.can_read else self.most)
        visible = self.scoring.band((rows - end + length)[..., None], at)
        visible = visible & (rows < end)[..., None] & (at < length)[:, None]
        keys = self._key_indices((owner - 1).clamp(0, self.sequences - 1), at)
        k, v = (torch.where(visible.any(1)[..., None, None], t[keys], 0).transpose(1, 2) for t in (k, v))
        rows, visible = rows.clamp(max=q.shape[0] - 1), visible.repeat(1, self.group, 1)[:, None]
        if sinks is not None:
            sinks = sinks[:, None].expand(-1, self.size).reshape(self.k_heads, -1, 1)
        return Step(rows, keys, visible, self.by_group(q, rows, visible), k, v, sinks)

    def steps(self) -> Iterator[Step]:
        q, v = self.given.q, self.given.v
        elements = self.most * (self.size * q.shape[1] + self.k_heads * (q.shape[2] + v.shape[-1]))
        blocks = max(1, STEP_ELEMENTS // elements)
        for first in range(0, self.count, blocks):
            yield self._step(self._range(first, min(first + blocks, self.count)))

    def slots(self) -> Tensor:
        """Where each row of q is among the rows of all blocks."""
        rows = self._range(0, self.given.q.shape[0])
        owner = torch.searchsorted(self.starts, rows, right=True) - 1
        return self.first_blocks[owner] * self.size + rows - self.starts[owner]


def attend(given: Operands, scoring: Scoring, can_read: bool) -> Tensor:
    q, k, v = given[:3]
    if given.is_empty:  # the sums of nothing keep the result in autograd's graph
        return q.new_zeros(*q.shape[:2], v.shape[-1]) + q[:0].sum() + k[:0].sum() + v[:0].sum()
    blocks, results = Blocks(given, scoring, can_read), []
    for step in blocks.steps():
        logits = scoring.logits(widened(step.q) @ widened(step.k).mT, q.shape[2])
        weights, _ = scoring.weights(logits, step.visible, step.sinks)
        results.append(blocks.by_row(weights.to(v.dtype) @ step.v, step.visible).flatten(0, 1))
    return torch.cat(results)[blocks.slots()].contiguous()


def gradients(grad: Tensor, given: Operands, scoring: Scoring) -> tuple[Tensor, ...]:
    """Of q, k, v and the sinks, in float32. Autograd would keep the logits of all steps."""
    shapes = (given.q.shape, given.k.shape, given.v.shape, given.q.shape[1:2])
    of_q, of_k, of_v, of_sinks = (grad.new_zeros(shape, dtype=torch.float32) for shape in shapes)
    if given.is_empty:
        return of_q, of_k, of_v, of_sinks
    blocks, width = Blocks(given, scoring, grad.is_cpu), given.q.shape[2]
    for step in blocks.steps():
        q, k, v, seed = map(widened, (*step[3:6], blocks.by_group(grad, step.rows, step.visible)))
        logits = scoring.logits(q @ k.mT, width)
        weights, of_sink = scoring.weights(logits, step.visible, step.sinks)
        of_weights = seed @ v.mT
        mean = (weights * of_weights).sum(-1, keepdim=True)
        of_products = weights * (of_weights - mean) * scoring.scale_for(width)
        if scoring.softcap is not None:
            of_products *= 1 - (logits / scoring.softcap).square()
        of_q.index_put_((step.rows,), blocks.by_row(of_products @ k, step.visible), accumulate=True)
        of_k.index_put_(step.keys, (of_products.mT @ q).transpose(1, 2), accumulate=True)
        of_v.index_put_(step.keys, (weights.mT @ seed).transpose(1, 2), accumulate=True)
        if of_sink is not None:
            of_sinks -= blocks.by_row(of_sink * mean, step.visible).sum((0, 1, 3))
    return of_q, of_k, of_v, of_sinks
