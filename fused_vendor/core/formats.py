"""How a GEMM's weight is stored. Problems, tuning buckets, builds and back ends all read this one record."""

from typing import NamedTuple

import torch

from fused_vendor.core.layouts import Layout


class WeightFormat(NamedTuple):
    dtype: torch.dtype  # of its elements
    transposed: bool  # stored as [K, N], as GPT-2 has it, and not as [N, K]
    scheme: str | None = None  # of an FP8 weight's scale: see quantized.py

    @classmethod
    def of(cls, weight: Layout, scheme: str | None = None) -> "WeightFormat":
        return cls(weight.dtype, weight.col_stride != 1 and weight.row_stride == 1, scheme)

    @property
    def words(self) -> list[str]:
        """What sets it apart from the usual format, in the names of builds and of tuning buckets."""
        return ["kn"] * self.transposed + ([self.scheme] if self.scheme else [])

    def as_stored(self, weight: Layout, n: int, k: int) -> tuple[Layout, int, int]:
        """An [N, K] weight with its rows and columns as they lie in memory."""
        return (weight.transposed(), k, n) if self.transposed else (weight, n, k)
