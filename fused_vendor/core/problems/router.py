"""The problems of a mixture's router: the choice of experts from logits, and all that leads to it."""

import math
from dataclasses import dataclass

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Layout
from fused_vendor.core.problems.gemm import GemmProblem, rows_bucket
from fused_vendor.core.problems.rows import RowProblem


@dataclass(frozen=True)
class TopExpertsProblem:
    device: DeviceFacts
    shape: tuple[int, ...]  # of the logits
    logits: Layout
    top_k: int
    scoring: str  # "softmax" or "sigmoid"
    renormalizes: bool
    weights_dtype: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.logits.dtype

    @property
    def tokens(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def experts(self) -> int:
        return self.shape[-1]

    def bucket(self) -> str:
        return f"{rows_bucket(self.tokens)}x{self.experts},top{self.top_k}"


@dataclass(frozen=True)
class RouterProblem:
    device: DeviceFacts
    dtype: torch.dtype
    x: Layout
    norm_weight: Layout | None
    offset: float  # added to the norm's weight
    # Each step as a launch of its own.
    norm: RowProblem
    product: GemmProblem
    choice: TopExpertsProblem

    def bucket(self) -> str:
        return f"{self.product.bucket()},top{self.choice.top_k}"
