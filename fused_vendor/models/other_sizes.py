"""A call's tensors at other batch sizes and lengths: enough to meet each kernel that the call can need."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.triton.attention import FEW_QUERIES
from fused_vendor.core.families import BUCKETS, FamiliesByRows, HasFamilies
from fused_vendor.core.op import Op, Options, Tensors
from fused_vendor.ops.attention import ATTENTION
from fused_vendor.ops.shared_mask import MASK_SUMMARY, SUMMARIZED_ATTENTION

# Beyond these, no back end's choice of kernel changes.
_LENGTHS = sorted({*range(1, 18), *[each + step for each in BUCKETS if each <= 2**16 for step in (0, 1)]})
# Attention's kernel depends on the power of two that divides its keys, and on whether they are split.
_KEYS = sorted({1, 2, 3, 4, 8, 16, 32, 64, *[base + 2**step for base in (256, 8192) for step in range(8)]})
_QUERIES = (1, 2, 3, 4, FEW_QUERIES, FEW_QUERIES + 1, 130, 4100)
_BATCHES = (1, 3, 600)
_HINTS = [2**power for power in range(17)]  # a hint is rounded up to a power of two


def on_meta(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """With another shape, but the same order of dimensions, gaps between them and alignment."""
    strides, old, new = [0] * tensor.dim(), 1, 1
    for dim in sorted(range(tensor.dim()), key=lambda dim: (tensor.stride(dim), -dim)):
        if stride := tensor.stride(dim):
            strides[dim] = new * stride // old if stride % old == 0 else max(1, new + stride - old)
            old, new = stride * max(1, tensor.shape[dim]), strides[dim] * max(1, shape[dim])
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    return torch.empty(new + offset, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset)


def _leading_sizes(leading: Sequence[int]) -> set[tuple[int, ...]]:
    """Any dimension may be the batch or the length, and one of size 1 gives a layout of its own."""
    found = {(*leading,)}
    for others in itertools.product(*[{1, max(2, size)} for size in leading]):
        lengths = _LENGTHS if others.count(1) == len(others) else (1, 2, 17)
        found |= {
            (*others[:dim], length, *others[dim + 1 :]) for dim in range(len(others)) for length in lengths
        }
    return found


def _with_sizes(tensor: Tensor, sizes: dict[int, int]) -> Tensor:
    """`sizes` is by dimension, counted from the end."""
    return on_meta(tensor, [sizes.get(at - tensor.dim(), size) for at, size in enumerate(tensor.shape)])


def _masks(mask: Tensor, sizes: dict[int, int]) -> Iterator[Tensor]:
    """One that is cut from a wider mask keeps that one's stride, which may have any divisor."""
    yield (resized := _with_sizes(mask, sizes))
    if min([each for each in mask.stride()[:-1] if each > 1], default=0) > max(mask.shape[-1:], default=1):
        *rows, keys = [
            size if step else 1 for size, step in zip(resized.shape, resized.stride(), strict=True)
        ]
        for gap in (0, 1, 2, 4, 8):
            yield resized.new_empty((*rows, keys + gap))[..., :keys].expand(resized.shape)


def _at_every_length(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Iterator[Tensors]:
    """A decode step stays one. A dimension that the call broadcasts keeps its size of 1."""
    is_decoding, outermost = q.shape[-2] == 1 < k.shape[-2], -q.dim()
    keyed = [(queries, keys) for queries in ((1,) if is_decoding else _QUERIES) for keys in _KEYS]

    def following(tensor: Tensor, changes: dict[int, tuple[int, int]]) -> dict[int, int]:
        return {
            dim: new
            for dim, (old, new) in changes.items()
            if -dim <= tensor.dim() and tensor.shape[dim] == old
        }

    for batch, (queries, keys) in itertools.product(_BATCHES, keyed):
        batched = {outermost: (q.shape[0], batch)} if q.dim() > 2 else {}
        by_query, by_key = (q.shape[-2], queries), (k.shape[-2], keys)
        operands = [
            _with_sizes(each, following(each, batched | {-2: length}))
            for each, length in ((q, by_query), (k, by_key), (v, by_key))
        ]
        masks = (
            [None] if mask is None else _masks(mask, following(mask, batched | {-2: by_query, -1: by_key}))
        )
        yield from ((*operands, each, *rest) for each in masks)


def _of_every_width(mask: Tensor) -> Iterator[Tensors]:
    for batch, keys in itertools.product(_BATCHES[:2], _KEYS):
        wanted = {-4: batch, -2: _QUERIES[-2], -1: keys}
        sizes = {dim: size for dim, size in wanted.items() if mask.shape[dim] > 1}
        yield from ((each,) for each in _masks(mask, sizes))


def with_every_hint(op: Op[Any], options: Options) -> Iterator[Options]:
    """The packed attention ops choose their kernels by these, and not by their tensors' sizes."""
    count = len(op.hints) if isinstance(op, HasFamilies) else 0
    for hints in itertools.product(_HINTS, repeat=count):
        yield (*hints, *options[count:])


def at_every_size(op: Op[Any], tensors: Tensors) -> Iterator[Tensors]:
    if op in (ATTENTION, SUMMARIZED_ATTENTION):
        yield from _at_every_length(*tensors)
    if op is MASK_SUMMARY:
        yield from _of_every_width(*tensors)
    leading, by_rows = tensors[0].shape[:-1], op.row_tensors if isinstance(op, FamiliesByRows) else ()

    def resized(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        own = tensor.shape[:-1]
        triples = zip(own, leading[len(leading) - len(own) :], sizes[len(sizes) - len(own) :], strict=True)
        return on_meta(
            tensor, [*[new if size == old else size for size, old, new in triples], *tensor.shape[-1:]]
        )

    for sizes in _leading_sizes(leading) if by_rows else [leading]:
        yield tuple(
            resized(each, sizes) if i in by_rows and each is not None else each
            for i, each in enumerate(tensors)
        )
