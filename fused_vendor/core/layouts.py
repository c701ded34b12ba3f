"""Describes tensors as kernels see them: mostly as matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

VECTOR_BYTES = 16  # the widest load, and the alignment that TMA, Hopper's copy unit, needs


@dataclass(frozen=True)
class Layout:
    """A tensor, broadcast to some shape, with all but its last dimension taken as rows.

    Rows may come in batches, which describes a broadcast along a middle dimension. Strides count elements.
    """

    dtype: torch.dtype
    alignment: int  # of the first element, in bytes, up to VECTOR_BYTES
    row_stride: int
    col_stride: int
    batch_rows: int = 0  # 0 when the rows are evenly spaced
    batch_stride: int = 0

    def has_aligned_rows(self, alignment: int = VECTOR_BYTES) -> bool:
        """Whether each row is contiguous and starts on a multiple of `alignment` bytes."""
        size = self.dtype.itemsize
        starts = (self.alignment, self.row_stride * size, self.batch_stride * size)
        return self.col_stride == 1 and all(start % alignment == 0 for start in starts)

    def is_row_major(self, cols: int) -> bool:
        """Whether rows are contiguous, evenly spaced and apart, as BLAS and TMA want them."""
        return self.col_stride == 1 and self.batch_rows == 0 and self.row_stride >= cols

    def is_aligned_row_major(self, cols: int) -> bool:
        return self.is_row_major(cols) and self.has_aligned_rows()

    @property
    def matrix_alignment(self) -> int:
        """In bytes, of every row of a row-major matrix, or every column of a column-major one."""
        return math.gcd(self.alignment, max(self.row_stride, self.col_stride) * self.dtype.itemsize)

    def transposed(self) -> Layout:
        return Layout(self.dtype, self.alignment, self.col_stride, self.row_stride)


def broadcast_strides(tensor: torch.Tensor, shape: Sequence[int]) -> list[int]:
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [0] * (len(shape) - len(strides)) + strides


def merged(dims: Iterable[Sequence[int]]) -> list[tuple[int, ...]]:
    """Joins neighbours wherever all strides allow. Each is a size and its strides, innermost first."""
    levels: list[tuple[int, ...]] = []
    for size, *strides in dims:
        if levels and strides == [levels[-1][0] * stride for stride in levels[-1][1:]]:
            levels[-1] = (levels[-1][0] * size, *levels[-1][1:])
        elif size != 1:
            levels.append((size, *strides))
    return levels


def leading_levels(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """All dimensions but the last, merged."""
    return merged([*zip(shape, *strides, strict=True)][-2::-1])


def row_levels(tensor: torch.Tensor, shape: Sequence[int]) -> list[tuple[int, ...]]:
    return leading_levels(shape, broadcast_strides(tensor, shape))


def alignment_of(tensor: torch.Tensor) -> int:
    return math.gcd(tensor.data_ptr(), VECTOR_BYTES)


def layout_of(tensor: torch.Tensor, shape: Sequence[int] | None = None) -> Layout:
    """`tensor` must have at most two `row_levels`: its rows are evenly spaced, or come in batches."""
    shape = tensor.shape if shape is None else shape
    levels = row_levels(tensor, shape)
    # A stride that is never used gets the value that most kernels accept.
    col_stride = broadcast_strides(tensor, shape)[-1] if shape[-1] > 1 else 1
    row_stride = levels[0][1] if levels else -(-shape[-1] // VECTOR_BYTES) * VECTOR_BYTES
    batch = (levels[0][0], levels[1][1]) if len(levels) > 1 else (0, 0)
    return Layout(tensor.dtype, alignment_of(tensor), row_stride, col_stride, *batch)


def optional_layout(tensor: torch.Tensor | None, shape: Sequence[int]) -> Layout | None:
    return None if tensor is None else layout_of(tensor, shape)


def vector_layout(tensor: torch.Tensor | None) -> Layout | None:
    """A vector that is the same for every row."""
    return None if tensor is None else layout_of(tensor, (2, len(tensor)))


def dense_layout(dtype: torch.dtype, cols: int) -> Layout:
    """A freshly allocated matrix."""
    return Layout(dtype, VECTOR_BYTES, cols, 1)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the dimensions as they lie in memory, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in range(len(shape) - 1, -1, -1) if order is None else reversed(order):
        strides[dim], step = step, step * (shape[dim] or 1)
    return tuple(strides)


def channels_last_order(dims: int) -> tuple[int, ...]:
    return (0, *range(2, dims), 1)


def has_matrix_form(tensor: torch.Tensor, shape: Sequence[int]) -> bool:
    """Whether one Layout describes it as positions by channels, when broadcast to `shape`, [N, C, ...]."""
    moved = tensor.expand(shape).movedim(1, -1)
    return len(row_levels(moved, moved.shape)) <= 2


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Dense in that order of dimensions, with no copy if it is so already."""
    if list(order) == sorted(order):
        return tensor.contiguous()
    return tensor.permute(*order).contiguous().permute(*[order.index(dim) for dim in range(len(order))])


def is_scattered(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether a tensor's elements are spread thinly over more bytes than 32 bits can count.

    cuBLAS and SDPA allow for large dense tensors, but hold strides and the offsets within a tile in 32 bits.
    """
    if 0 in shape:
        return False
    reach = sum(max(1, size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return reach * dtype.itemsize >= 2**31 and reach > 4 * math.prod(shape)


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with no gaps, and with the same order of dimensions. What is broadcast stays so."""
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    stored = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    copy = torch.empty_permuted(stored.shape, order, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(stored).expand(tensor.shape)


@dataclass(frozen=True)
class Strided:
    """A tensor of any rank without its data."""

    dtype: torch.dtype
    alignment: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Strided:
        return cls(tensor.dtype, alignment_of(tensor), tuple(tensor.shape), tensor.stride())

    def meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def viewed(self, view: Callable[[torch.Tensor], torch.Tensor]) -> Strided:
        """`view` must keep the first element."""
        return replace(Strided.of(view(self.meta())), alignment=self.alignment)

    def with_dims(self, dims: int) -> Strided:
        """With leading dimensions of size 1, as many as it lacks."""
        return self.viewed(lambda tensor: tensor[(None,) * (dims - tensor.dim())])

    def broadcast(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The strides, with 0 wherever it has one element."""
        return tuple(broadcast_strides(self.meta(), shape))

    def matrix(self) -> Layout:
        return replace(layout_of(self.meta()), alignment=self.alignment)

    @property
    def is_scattered(self) -> bool:
        return is_scattered(self.shape, self.strides, self.dtype)

    def has_aligned_rows(self) -> bool:
        starts = [self.alignment, *[each * self.dtype.itemsize for each in self.broadcast(self.shape)[:-1]]]
        return self.strides[-1] == 1 and all(start % VECTOR_BYTES == 0 for start in starts)


@dataclass(frozen=True)
class Output:
    """A dense tensor that a launch allocates."""

    shape: Sequence[int]
    dtype: torch.dtype
    order: Sequence[int] | None = None  # its dimensions in memory, outermost first

    alignment = VECTOR_BYTES

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, self.order)

    @property
    def strided(self) -> Strided:
        return Strided(self.dtype, self.alignment, tuple(self.shape), self.strides)
