"""Sorts calls into families, whose members differ only in their batch size and lengths.

One plan can be resized to serve many members. So a family's key must hold everything else about a call: its
members pass the same checks and rank the back ends alike. What changes is returned as the sizes. The first of
them is the call's bucket, the range of sizes that shares one entry of the tuning file.

Every call with a new shape comes through here, so nothing here asks a tensor what its signature already says.
"""

from bisect import bisect_left
from collections.abc import Hashable
from math import gcd, prod
from operator import mul
from typing import Any

from fused_vendor.core.op import Options, Sizes, Tensors
from fused_vendor.core.problems import MAX_EXTENT, power_of_two_at_least
from fused_vendor.core.problems.attention import is_regular
from fused_vendor.core.problems.gemm import rows_bucket

# For each tensor: None, or its shape and strides followed by what no size changes, such as its dtype.
Signatures = list[Any]
Member = tuple[Hashable, Sizes]

# The row counts after which an op may rank its back ends otherwise. One row has a layout of its own.
RANK_STEPS = (1, 32, 256)
# The most rows of each tuning bucket.
BUCKETS = sorted({rows_bucket(digits << shift) for digits in range(1, 9) for shift in range(29)})
# A tensor that reaches over fewer elements is never `is_scattered`, so it needs no copy at any size.
NEAR_ELEMENTS = 2**29


class HasFamilies:
    """An op whose plans can serve other sizes."""

    hints: tuple[str, ...] = ()  # its first options, if they are sizes that have no effect on the result

    def with_rounded_hints(self, options: Options) -> Options:
        """Planning sees only these, so few values of a hint need a plan of their own."""
        for name, size in zip(self.hints, options, strict=False):
            if size < 0:
                raise ValueError(f"{name} must be at least 0, got {size}")
        count = len(self.hints)
        return (*map(power_of_two_at_least, options[:count]), *options[count:])

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        """The key of the call's family and its sizes, if it has one. The arguments are unchecked."""
        raise NotImplementedError


class FamiliesByRows(HasFamilies):
    """The sizes are the bucket, the row count, and the first tensor's leading dimensions and spacing.

    The spacing is 0, unless the op `takes_any_spacing` and the rows are one token of each sequence, as
    in `hidden[:, -1]`. Then it is their stride, which changes with the length.
    """

    row_tensors: tuple[int, ...] = (0,)  # the positions of those that have, or broadcast to, these dimensions
    takes_any_spacing = False

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        leading = (*signatures[0][0],)[:-1]
        rows = prod(leading)
        if not (leading and 0 < rows <= MAX_EXTENT):
            return None
        spacing = 0
        for i in self.row_tensors:
            if i < len(signatures) and (signature := signatures[i]) and len(shape := signature[0]) > 1:
                if shape == (*leading, width := shape[-1]) and tensors[i].is_contiguous():
                    signatures[i] = (width, signature[2:])
                elif i == 0 and self.takes_any_spacing and (spacing := _spacing(signature, rows)):
                    signatures[i] = (width, spacing % 16, signature[2:])
                elif form := _strided_form(shape, signature[1], leading):
                    signatures[i] = (form, signature[2:])
                else:
                    return None
        return (bisect_left(RANK_STEPS, rows), *signatures), (
            bisect_left(BUCKETS, rows),
            rows,
            leading,
            spacing,
        )


def _spacing(signature: Any, rows: int) -> int:
    """The stride of aligned rows that lie along the first dimension alone, or else 0."""
    shape, strides, _, _, misalignment, _ = signature
    is_aligned = strides[-1] == 1 and strides[0] % 8 == 0 and misalignment == 0
    return strides[0] * (
        is_aligned and shape[0] == rows > 1 and shape[-1] < strides[0] < NEAR_ELEMENTS // rows
    )


def _strided_form(shape: Any, strides: Any, leading: tuple[int, ...]) -> Hashable:
    """The key for rows that are spaced out, or broadcast along [batch, position]. None for any others."""
    if not len(shape) - 1 <= len(leading) <= 2 or strides[-1] != 1:
        return None
    batches, length = (1, *leading)[-2:]
    own_batches, own_length, width = (1, *shape)[-3:]
    outer, inner = strides[0] * (own_batches > 1), strides[-2] * (own_length > 1)
    fits = own_batches in (1, batches) and own_length in (1, length) and 1 not in (outer, inner)
    if not fits or batches * outer + length * inner + width >= NEAR_ELEMENTS:
        return None
    batch_stride = None if batches == 1 or outer == length * inner else outer
    return width, inner, batch_stride, shape == (*leading, width), bisect_left(RANK_STEPS, length)


def by_lengths(signatures: Signatures) -> Member | None:
    """For attention on [B, H, S, D] with aligned rows, where only the mask broadcasts.

    The sizes are the bucket, B, the two lengths, and the strides of q, k, v and the mask.
    """
    q, k, v, mask, sinks = signatures
    if not (q and k and v and len(q[0]) == len(k[0]) == len(v[0]) == 4):
        return None
    (batch, heads, queries, width), (_, k_heads, keys, v_width) = q[0], v[0]
    steps = q[1][:3] + k[1][:3] + v[1][:3]
    if not (
        min(width, v_width) > 1
        and k[0] == (batch, k_heads, keys, width)
        and v[0][0] == batch
        and heads >= k_heads
        and 0 < batch * heads * queries <= MAX_EXTENT
        and 1 < keys <= MAX_EXTENT
        and q[1][3] == k[1][3] == v[1][3] == 1
        and 0 not in steps
        and (multiple := gcd(16, *steps)) >= 8
    ):
        return None
    if mask:
        shape, strides = (1, 1, 1, 1, *mask[0])[-4:], (0, 0, 0, 0, *mask[1])[-4:]
        strides = (
            strides[0] * (shape[0] > 1),
            strides[1] * (shape[1] > 1),
            strides[2] * (shape[2] > 1),
            strides[3],
        )
        fits = shape[0] in (1, batch) and shape[1] in (1, heads) and shape[2] in (1, queries)
        if not fits or len(mask[0]) > 4 or shape[3] != keys or strides[3] != 1 or 1 in strides[:3]:
            return None
        mask = (strides[1] > 0, strides[2] > 0, mask[2:])
    else:
        strides = None
        reach = sum(map(mul, (*q[0], *k[0], *v[0]), q[1] + k[1] + v[1]))
        if is_regular(batch, queries, keys) or reach >= 2 * NEAR_ELEMENTS or batch >= 2**16:
            return None  # only here can the sizes decide between SDPA and Triton
    key = (
        (heads, k_heads, width, v_width, q[2:], k[2:], v[2:], mask, sinks),
        (queries == 1, steps[1] < steps[2]),  # these settle the order of the result's dimensions
        # Kernels are compiled for what each stride is a multiple of, the result's too.
        (multiple == 16 and v_width % 16 == 0)
        or (batch == 1, gcd(16, queries * v_width), *[step % 16 for step in steps]),
    )
    bucket = ((batch * heads - 1).bit_length(), (queries - 1).bit_length(), (keys - 1).bit_length())
    return key, (bucket, batch, queries, keys, q[1], k[1], v[1], strides)


def by_sequences(signatures: Signatures) -> Member | None:
    """For attention on packed sequences with aligned rows. The signatures are in `paged_attention`'s order.

    The sizes are the bucket, the tokens, the sequences, k's rows or pages, the table's width, and the strides
    of q, k, v and the table. With no table, its width is 0 and its strides are None.
    """
    q, k, v, table, q_offsets, k_lengths, sinks = signatures
    if not (q and k and v and q_offsets and k_lengths):
        return None
    if not (len(q[0]) == 3 and len(k[0]) == len(v[0]) == 3 + bool(table) and len(q_offsets[0]) == 1):
        return None
    (tokens, heads, width), (rows, *k_shape), (v_rows, *v_shape) = q[0], k[0], v[0]
    sequences, columns, strides, keys = q_offsets[0][0] - 1, 0, None, rows
    if table:
        if len(table[0]) != 2 or table[0][0] != sequences or table[1][1] != 1:
            return None
        columns, strides, table = table[0][1], table[1], table[2:]
        keys = columns * k_shape[0]
    if not (
        v_rows == rows > 0 < sequences
        and tokens > 0 < keys
        and k_lengths[0] == (sequences + (not table),)
        and q_offsets[1] == k_lengths[1] == (1,)
        and (tokens + sequences) * heads + keys + rows <= MAX_EXTENT // 64
        and q[1][2] == k[1][-1] == v[1][-1] == 1
        and gcd(*q[1][:2], *k[1][:-1], *v[1][:-1]) % 8 == 0
    ):
        return None
    key = (heads, width, *k_shape, *v_shape, q[2:], k[2:], v[2:], table, q_offsets[2:], k_lengths[2:], sinks)
    bucket = ((tokens - 1).bit_length(), (sequences - 1).bit_length(), (keys - 1).bit_length())
    return key, (bucket, tokens, sequences, rows, columns, q[1], k[1], v[1], strides)
