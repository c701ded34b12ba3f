"""The problem of a layer whose weights have low-rank adapters."""

from dataclasses import dataclass

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.problems.qkv import QkvProblem


@dataclass(frozen=True)
class AdaptedProblem:
    device: DeviceFacts
    dtype: torch.dtype
    plain: GemmProblem | QkvProblem
    ranks: tuple[int, ...]  # one for each weight, which is 0 if that has no adapter
    has_aligned_adapters: bool  # whether every row of their contiguous matrices starts on 16 bytes

    def bucket(self) -> str:
        return f"{self.plain.bucket()},rank{max(self.ranks)}"
