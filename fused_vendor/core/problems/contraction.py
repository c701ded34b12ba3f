"""A product of two tensors in Einstein's notation, as a batch of matrix products on the same memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import NamedTuple

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Layout, Output, Strided, merged

# A letter, or for the dimensions under an ellipsis, how far each is from its end.
Label = str | int


class Labels(NamedTuple):
    a: list[Label]
    b: list[Label]
    out: list[Label]


def _expanded(term: str, hidden: int) -> list[Label]:
    before, dots, after = term.partition("...")
    return [*before, *(range(hidden - 1, -1, -1) if dots else ()), *after]


def _is_term(text: str) -> bool:
    return not text.replace("...", "", 1).strip(ascii_letters)


def parse(equation: str, a_dims: int, b_dims: int) -> Labels:
    # With no regular expression, since torch.compile can trace one only while Python has it cached.
    operands, arrow, result = equation.replace(" ", "").partition("->")
    a, comma, b = operands.partition(",")
    if not (comma and _is_term(a) and _is_term(b) and _is_term(result)):
        raise ValueError(f"equation must have two operands, as 'bij,bjk->bik' does, got {equation!r}")
    inputs, most_hidden = [], 0
    for name, term, dims in (("input", a, a_dims), ("other", b, b_dims)):
        hidden = dims - len(term.replace("...", ""))
        if hidden < 0 or (hidden and "..." not in term):
            raise ValueError(f"{name} must have the dimensions {term!r}, got {dims} of them")
        inputs.append(_expanded(term, hidden))
        most_hidden = max(most_hidden, hidden)
    letters = (a + b).replace("...", "")
    implied = "..." + "".join(sorted([each for each in letters if letters.count(each) == 1]))
    term = result if arrow else implied
    if any([term.count(each) > 1 or each not in letters for each in term.replace("...", "")]):
        raise ValueError(f"equation must end in distinct labels of its operands, got {equation!r}")
    return Labels(inputs[0], inputs[1], _expanded(term, most_hidden))


def sizes_of(labels: Labels, a_shape: Sequence[int], b_shape: Sequence[int]) -> dict[Label, int]:
    """A size of 1 broadcasts between the operands."""
    sizes: dict[Label, int] = {}
    for name, own, shape in (("input", labels.a, a_shape), ("other", labels.b, b_shape)):
        for label, size in zip(own, shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[own.index(label)]:
                raise ValueError(f"{name} must have one size for {label!r}, got shape {list(shape)}")
            if size != known and size != 1 and known != 1:
                raise ValueError(f"other must have a shape that fits {list(a_shape)}, got {list(b_shape)}")
            sizes[label] = size if known == 1 else known
    return sizes


class Dim(NamedTuple):
    """A size, and its stride in each tensor."""

    size: int
    a: int
    b: int
    out: int


UNIT = Dim(1, 0, 0, 0)


def _merged(dims: list[Dim]) -> list[Dim]:
    return [Dim(*each) for each in merged(sorted(dims, key=lambda dim: (dim.out, dim.a, dim.b)))]


def _take_matrix_side(dims: list[Dim], candidates: list[Dim]) -> Dim:
    """Removes the best from `dims`: a contiguous one allows vector loads, and a long one fills the tiles."""
    if not candidates:
        return UNIT
    best = max(candidates, key=lambda dim: (dim.size >= 16 and 1 in dim[1:], dim.size))
    dims.remove(best)
    return best


@dataclass(frozen=True)
class ContractionProblem:
    device: DeviceFacts
    a: Strided
    b: Strided
    out: Output
    m: Dim
    n: Dim
    k: Dim
    batches: tuple[Dim, ...]
    depths: tuple[Dim, ...]  # summed, as k is
    tf32: bool

    @classmethod
    def of(
        cls, device: DeviceFacts, a: Strided, b: Strided, labels: Labels, tf32: bool
    ) -> ContractionProblem:
        sizes = sizes_of(labels, a.shape, b.shape)
        out = Output(tuple(sizes[label] for label in labels.out), a.dtype)

        def stride(label: Label, tensor: Strided, own: list[Label]) -> int:
            """A label that is repeated walks down a diagonal."""
            pairs = zip(own, tensor.broadcast(tensor.shape), strict=True)
            return sum(step for each, step in pairs if each == label)

        dims = {
            label: Dim(size, *map(stride, [label] * 3, (a, b, out.strided), labels))
            for label, size in sizes.items()
            if size != 1
        }
        kept = _merged([dim for label, dim in dims.items() if label in labels.out])
        summed = _merged([dim for label, dim in dims.items() if label not in labels.out])
        m = _take_matrix_side(kept, [dim for dim in kept if dim.b == 0])
        n = _take_matrix_side(kept, [dim for dim in kept if dim.a == 0])
        k = _take_matrix_side(summed, summed)
        return cls(device, a, b, out, m, n, k, tuple(kept), tuple(summed), tf32)

    @property
    def dtype(self) -> torch.dtype:
        return self.a.dtype

    @property
    def batch(self) -> int:
        return math.prod(dim.size for dim in self.batches)

    @property
    def depth(self) -> int:
        return math.prod(dim.size for dim in self.depths)

    def layouts(self) -> tuple[Layout, Layout, Layout]:
        """Of one [M, K], one [N, K] and one [M, N] matrix."""

        def layout(field: str, rows: Dim, cols: Dim) -> Layout:
            # A stride that is never used gets the value that most kernels accept.
            row_stride = getattr(rows, field) if rows.size > 1 else -(-cols.size // 16) * 16
            col_stride = getattr(cols, field) if cols.size > 1 else 1
            return Layout(self.dtype, getattr(self, field).alignment, row_stride, col_stride)

        return layout("a", self.m, self.k), layout("b", self.n, self.k), layout("out", self.m, self.n)

    def bucket(self) -> str:
        return f"{self.batch}x{self.m.size}x{self.n.size}x{self.k.size * self.depth}"
