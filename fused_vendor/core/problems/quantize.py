"""The problem of quantising 16-bit rows, or their norm."""

import math
from dataclasses import dataclass

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Layout
from fused_vendor.core.problems.gemm import rows_bucket
from fused_vendor.core.schemes import spans


@dataclass(frozen=True)
class QuantizeProblem:
    device: DeviceFacts
    shape: tuple[int, ...]
    x: Layout
    scheme: str  # "row" or "group"
    norm: str | None = None  # "layer_norm" or "rms_norm"
    eps: float = 0.0
    weight: Layout | None = None
    bias: Layout | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def m(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def k(self) -> int:
        return self.shape[-1]

    @property
    def groups(self) -> int:
        """The scales of each row."""
        return spans(self.k) if self.scheme == "group" else 1

    def bucket(self) -> str:
        return ",".join(filter(None, [f"{rows_bucket(self.m)}x{self.k}", self.scheme, self.norm]))
