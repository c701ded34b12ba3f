"""The problem that ops on whole tensors pose: their arguments and results, without the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Output, Strided
from fused_vendor.core.problems import power_of_two_at_least


@dataclass(frozen=True)
class TensorProblem:
    device: DeviceFacts
    op: str
    operands: Mapping[str, Strided]  # those that were given, in the op's order
    options: Mapping[str, Any]
    results: Sequence[Output]
    tf32: bool = False

    @property
    def first(self) -> Strided:
        return next(iter(self.operands.values()))

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    def bucket(self) -> str:
        return "x".join(str(power_of_two_at_least(size)) for size in self.first.shape)
