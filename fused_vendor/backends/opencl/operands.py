"""How a tensor lies in the host's memory and in the device's.

Only its elements travel. A tensor with gaps is first packed on the host, and what is broadcast stays so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_vendor.core.layouts import Layout, dense_strides, leading_levels

# A kernel receives the position in this tuple. None stands for an operand that was not given.
TYPES = (None, torch.float32, torch.float16, torch.bool)
ROW_LEVELS = 4  # the dimensions that the rows of a kernel's `Layout` can lie along

Dims = Sequence[tuple[int, int]]  # the size and stride of each dimension


@dataclass(frozen=True)
class Operand:
    """A view of a tensor from its first element on, whose last dimension is the kernel's columns."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    host_strides: tuple[int, ...]
    strides: tuple[int, ...]  # on the device

    @classmethod
    def of(cls, dtype: torch.dtype, dims: Dims, *, contiguous: bool = False) -> Operand:
        shape = tuple(size for size, _ in dims)
        host = tuple(stride * (size > 1) for size, stride in dims)
        stored = [size if stride else 1 for size, stride in zip(shape, host, strict=True)]
        strides = dense_strides(stored, sorted(range(len(dims)), key=host.__getitem__, reverse=True))
        strides = tuple(step * (size > 1) for size, step in zip(stored, strides, strict=True))
        if contiguous or len(leading_levels(shape, strides)) > ROW_LEVELS:
            strides = tuple(step * (size > 1) for size, step in zip(shape, dense_strides(shape), strict=True))
        return cls(dtype, shape, host, strides)

    @classmethod
    def matrix(cls, layout: Layout | None, rows: int, cols: int) -> Operand | None:
        if layout is None:
            return None
        batch = layout.batch_rows or rows
        dims = [(rows // batch, layout.batch_stride), (batch, layout.row_stride), (cols, layout.col_stride)]
        return cls.of(layout.dtype, dims)

    @property
    def count(self) -> int:
        """Of the elements on the device."""
        return 0 if 0 in self.shape else math.prod(self._stored_shape)

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def _stored_shape(self) -> list[int]:
        return [size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True)]

    def has_whole_packs(self, pack: int) -> bool:
        """Whether each row is a run of aligned vectors of that many elements."""
        return self.strides[-1] == 1 and all(
            each % pack == 0 for each in (self.shape[-1], *self.strides[:-1])
        )

    def flat(self, tensor: Tensor) -> Tensor:
        """Host memory that is laid out as the device's: the tensor's own if possible, or else new."""
        is_same = self.strides == self.host_strides
        return tensor.as_strided((self.count,), (1,)) if is_same else tensor.new_empty(self.count)

    def pack(self, tensor: Tensor, flat: Tensor) -> None:
        if self.strides != self.host_strides:
            shape = self._stored_shape
            flat.as_strided(shape, self.strides).copy_(tensor.as_strided(shape, self.host_strides))

    def unpack(self, flat: Tensor, tensor: Tensor) -> None:
        if self.strides != self.host_strides:
            tensor.as_strided(self.shape, self.host_strides).copy_(flat.as_strided(self.shape, self.strides))


def type_code(operand: Operand | None) -> int:
    return TYPES.index(operand.dtype if operand else None)


def layout_fields(operand: Operand | None) -> tuple[int, ...]:
    """The structure `Layout` in cpp/opencl/operands.cl."""
    levels = leading_levels(operand.shape, operand.strides) if operand else []
    sizes, strides = zip(*levels, *[(1, 0)] * (ROW_LEVELS - len(levels)), strict=True)
    return (type_code(operand), operand.strides[-1] if operand else 0, *sizes[:-1], *strides)
